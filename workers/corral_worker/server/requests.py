"""Checks a `GenerateRequest` and turns it into the engine's requests, one for each choice."""

from collections.abc import Collection, Mapping
from random import Random

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.errors import InvalidRequest
from corral_worker.models.config import ModelConfig
from corral_worker.scheduler.request import Request
from corral_worker.scheduler.sampling import Sampling
from corral_worker.server.images import parse_images
from corral_worker.server.model import LoadedModel

MOST_CHOICES = 128
MOST_ALTERNATIVES = 128
SAMPLING_SCALARS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


def is_slow_to_parse(message: pb.GenerateRequest) -> bool:
    params = message.sampling_params
    is_long = len(message.tokenized.input_ids) * max(params.n, 1) > 4096
    return is_long or params.HasField("constraint") or bool(message.mm_inputs.items)


def parse_request(message: pb.GenerateRequest, model: LoadedModel, *, exports: bool = False) -> list[Request]:
    """With `exports` there is one request, which samples nothing."""
    config, context_length = model.config, model.context_length
    _refuse_unsupported(message)
    params = message.sampling_params
    if params.n > MOST_CHOICES:
        raise InvalidRequest(f"n is {params.n}, but at most {MOST_CHOICES} is allowed")
    if not 0 <= message.top_logprobs_num <= MOST_ALTERNATIVES:
        raise InvalidRequest(f"top_logprobs_num must be from 0 to {MOST_ALTERNATIVES}")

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
    constraint = params.WhichOneof("constraint")
    # Nothing can follow a grammar's end, so that is not ignored.
    stop_tokens = frozenset(params.stop_token_ids).union(
        () if params.ignore_eos and not constraint else config.eos_tokens
    )
    if params.min_new_tokens and len(stop_tokens) == config.vocab_size:
        raise InvalidRequest("min_new_tokens cannot be met: every token is in stop_token_ids")

    given = {field.name: value for field, value in params.ListFields() if field.name in SAMPLING_SCALARS}
    bias = _parse_bias(params.logit_bias, config)
    sampling, prompt = Sampling(**{**config.sampling_defaults, **given}, logit_bias=bias), list(input_ids)
    guide = model.grammars.compile(constraint, getattr(params, constraint)) if constraint and not exports else None
    images = parse_images(message.mm_inputs, config, prompt)
    requests = [
        Request(
            id=message.request_id,
            index=index,
            prompt=prompt,
            max_new_tokens=min(limit, room),
            min_new_tokens=params.min_new_tokens,
            stop_tokens=stop_tokens,
            sampling=sampling,
            random=Random(params.sampling_seed + index if params.HasField("sampling_seed") else None),
            logprobs=message.top_logprobs_num if message.return_logprob else None,
            guide=guide.copy() if guide else None,
            images=images,
            exports=exports,
        )
        for index in range(1 if exports else params.n or 1)
    ]
    for request in requests:
        request.blocks()  # hashed here, where it holds up no step
    return requests


def _refuse_unsupported(message: pb.GenerateRequest) -> None:
    params = message.sampling_params
    asked = {
        "structural_tag": params.HasField("structural_tag"),
        "custom_params": bool(params.custom_params.fields),
        "token_ids_logprob": bool(message.token_ids_logprob),
        "logprob_start_len": message.HasField("logprob_start_len") and message.logprob_start_len >= 0,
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
