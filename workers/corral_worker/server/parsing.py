"""Validates a `GenerateRequest` and turns it into the engine's requests, one for each choice."""

from collections.abc import Collection, Mapping
from random import Random

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.engine.model import LoadedModel
from corral_worker.engine.request import Request
from corral_worker.errors import InvalidRequest
from corral_worker.models.config import ModelConfig
from corral_worker.multimodal.inputs import parse_images
from corral_worker.sampling_params import SamplingParams

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 128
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
    """Whether to parse it in a thread, so as not to block the event loop."""
    params = message.sampling_params
    is_long = len(message.tokenized.input_ids) * max(params.n, 1) > 4096
    return is_long or params.HasField("constraint") or bool(message.mm_inputs.items)


def parse_request(message: pb.GenerateRequest, model: LoadedModel, *, prefill_only: bool = False) -> list[Request]:
    """With `prefill_only` there is one request whatever `n` is, since the choices share the prompt's KV."""
    config, context_length = model.config, model.context_length
    _reject_unsupported(message)
    params = message.sampling_params
    if params.n > MAX_CHOICES:
        raise InvalidRequest(f"n is {params.n}, but at most {MAX_CHOICES} is allowed")
    if not 0 <= message.top_logprobs_num <= MAX_TOP_LOGPROBS:
        raise InvalidRequest(f"top_logprobs_num must be from 0 to {MAX_TOP_LOGPROBS}")

    input_ids = message.tokenized.input_ids
    if not input_ids:
        raise InvalidRequest("input_ids is empty")
    max_output = context_length - len(input_ids)
    if max_output < 1:
        raise InvalidRequest(
            f"the prompt has {len(input_ids)} tokens, which leaves no room for output "
            f"in the context length of {context_length}"
        )
    _check_tokens("input_ids", input_ids, config)

    limit = params.max_new_tokens if params.HasField("max_new_tokens") else max_output
    if limit < 1:
        raise InvalidRequest("max_new_tokens must be at least 1")
    if params.min_new_tokens > limit:
        raise InvalidRequest(f"min_new_tokens is {params.min_new_tokens}, but at most {limit} are allowed")

    _check_tokens("stop_token_ids", params.stop_token_ids, config)
    constraint = params.WhichOneof("constraint")
    # ignore_eos does not apply with a grammar, since only EOS can follow the grammar's end.
    stop_tokens = frozenset(params.stop_token_ids).union(
        () if params.ignore_eos and not constraint else config.eos_tokens
    )
    if params.min_new_tokens and len(stop_tokens) == config.vocab_size:
        raise InvalidRequest("min_new_tokens cannot be met: every token is in stop_token_ids")

    given = {field.name: value for field, value in params.ListFields() if field.name in SAMPLING_SCALARS}
    bias = _parse_bias(params.logit_bias, config)
    sampling, prompt = SamplingParams(**{**config.sampling_defaults, **given}, logit_bias=bias), list(input_ids)
    grammar = (
        model.grammars.compile(constraint, getattr(params, constraint)) if constraint and not prefill_only else None
    )
    images = parse_images(message.mm_inputs, config, prompt)
    requests = [
        Request(
            id=message.request_id,
            index=index,
            prompt=prompt,
            max_new_tokens=min(limit, max_output),
            min_new_tokens=params.min_new_tokens,
            stop_tokens=stop_tokens,
            sampling=sampling,
            random=Random(params.sampling_seed + index if params.HasField("sampling_seed") else None),
            logprobs=message.top_logprobs_num if message.return_logprob else None,
            grammar=grammar.copy() if grammar else None,
            images=images,
            prefill_only=prefill_only,
        )
        for index in range(1 if prefill_only else params.n or 1)
    ]
    for request in requests:
        request.blocks()  # hash now, so that the engine thread need not
    return requests


def _reject_unsupported(message: pb.GenerateRequest) -> None:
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
