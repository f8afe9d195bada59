"""Reading and writing the fields that several engines share."""

from collections.abc import Mapping
from typing import Any

from corral.domain.specs import ROLES, Role
from corral.domain.workers import Handoff
from corral.engines.inference import EngineRequest, Sampling


def common_fields(sampling: Sampling) -> dict[str, Any]:
    """Those that have one name and one meaning in every protocol."""
    names = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
    return {name: getattr(sampling, name) for name in names}


def scheduler_sampling(request: EngineRequest) -> dict[str, Any]:
    """The SamplingParams that SGLang's and TokenSpeed's schedulers share."""
    sampling = request.sampling
    return dict(
        n=1,
        max_new_tokens=request.max_tokens,
        min_new_tokens=sampling.min_tokens,
        top_k=sampling.top_k or -1,
        logit_bias={str(token): bias for token, bias in sampling.logit_bias.items()},
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        skip_special_tokens=True,
        spaces_between_special_tokens=True,
        **common_fields(sampling),
        **constraint_field(sampling, "ebnf_grammar"),
    )


def constraint_field(sampling: Sampling, ebnf_name: str) -> dict[str, Any]:
    given = sampling.constraint
    return {ebnf_name if given.kind == "ebnf" else given.kind: given.text} if given else {}


def seed_in(bits: int, sampling: Sampling) -> int | None:
    return None if sampling.seed is None else sampling.seed % (1 << bits)


def pixel_dtype(reported: str, default: str) -> str:
    return reported if reported in ("float32", "bfloat16", "float16") else default


def launch_arguments(server_info: Any) -> dict[str, Any]:
    return dict(getattr(server_info, "server_args", {}))


def read_room_handoff(arguments: Mapping[str, Any]) -> Handoff:
    """From the launch arguments, which SGLang and TokenSpeed name alike."""
    mode, transport = arguments.get("disaggregation_mode"), arguments.get("disaggregation_transfer_backend")
    role: Role | None = "regular" if mode == "null" else next((role for role in ROLES if role == mode), None)
    return Handoff(
        "rooms",
        transport[:40] if isinstance(transport, str) and transport.isprintable() else None,
        role,
        positive_int(arguments.get("disaggregation_bootstrap_port")),
        language_only=any(arguments.get(name) is True for name in ("language_only", "language_model_only")),
    )


def positive_int(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**31 else None
