"""Checks a `GenerateRequest` and turns it into the engine's request."""

from collections.abc import Collection, Mapping
from random import Random

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.errors import InvalidRequest
from corral_worker.models.config import ModelConfig
from corral_worker.scheduler.request import Request
from corral_worker.scheduler.sampling import Sampling

SAMPLING_SCALARS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


def parse_request(message: pb.GenerateRequest, config: ModelConfig, context_length: int) -> Request:
    _refuse_unsupported(message)
    if not message.request_id:
        raise InvalidRequest("request_id is empty")
    params = message.sampling_params

    input_ids = message.tokenized.input_ids
    if not input_ids:
        raise InvalidRequest("input_ids is empty")
    room = context_length - len(input_ids)
    if room < 1:
        raise InvalidRequest(
            f"the prompt has {len(input_ids)} tokens, which leaves no room for output "
            f"in the context length of {context_length}"
        )
    _check_tokens("input_ids", input_ids, config)

    limit = params.max_new_tokens if params.HasField("max_new_tokens") else room
    if limit < 1:
        raise InvalidRequest("max_new_tokens must be at least 1")
    if params.min_new_tokens > limit:
        raise InvalidRequest(f"min_new_tokens is {params.min_new_tokens}, but at most {limit} are allowed")

    _check_tokens("stop_token_ids", params.stop_token_ids, config)
    stop_tokens = frozenset(params.stop_token_ids).union(() if params.ignore_eos else config.eos_tokens)
    if params.min_new_tokens and len(stop_tokens) == config.vocab_size:
        raise InvalidRequest("min_new_tokens cannot be met: every token is in stop_token_ids")

    given = {field.name: value for field, value in params.ListFields() if field.name in SAMPLING_SCALARS}
    bias = _parse_bias(params.logit_bias, config)
    return Request(
        id=message.request_id,
        prompt=list(input_ids),
        max_new_tokens=min(limit, room),
        min_new_tokens=params.min_new_tokens,
        stop_tokens=stop_tokens,
        sampling=Sampling(**{**config.sampling_defaults, **given}, logit_bias=bias),
        random=Random(params.sampling_seed if params.HasField("sampling_seed") else None),
    )


def _refuse_unsupported(message: pb.GenerateRequest) -> None:
    params = message.sampling_params
    constraint = params.WhichOneof("constraint")
    asked = {
        "n above 1": params.n > 1,
        str(constraint): constraint is not None,
        "custom_params": bool(params.custom_params.fields),
        "return_logprob": message.return_logprob,
        "top_logprobs_num": message.top_logprobs_num > 0,
        "token_ids_logprob": bool(message.token_ids_logprob),
        "logprob_start_len": message.HasField("logprob_start_len") and message.logprob_start_len >= 0,
        "mm_inputs": bool(message.mm_inputs.items),
        "encode_bootstrap_info": message.HasField("encode_bootstrap_info"),
        "kv_bootstrap_info": message.HasField("kv_bootstrap_info"),
        "data_parallel_rank other than 0": message.data_parallel_rank != 0,
    }
    if names := [name for name, present in asked.items() if present]:
        raise InvalidRequest(f"this worker does not support {', '.join(names)}")


def _parse_bias(bias: Mapping[str, float], config: ModelConfig) -> dict[int, float]:
    try:
        parsed = {int(token): value for token, value in bias.items()}
    except ValueError:
        raise InvalidRequest("the keys of logit_bias must be token ids") from None
    _check_tokens("logit_bias", parsed, config)
    return parsed


def _check_tokens(field: str, tokens: Collection[int], config: ModelConfig) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < config.vocab_size:
            raise InvalidRequest(f"{field} has token {token}, outside the vocabulary of {config.vocab_size}")
