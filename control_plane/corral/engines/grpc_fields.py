"""Fields that several gRPC protocols have alike."""

from typing import Any

from corral.engines.generation import Sampling


def common_fields(sampling: Sampling) -> dict[str, Any]:
    """Those that have one name and one meaning in every protocol."""
    names = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
    return {name: getattr(sampling, name) for name in names}


def constraint_field(sampling: Sampling, ebnf_name: str) -> dict[str, Any]:
    given = sampling.constraint
    return {ebnf_name if given.kind == "ebnf" else given.kind: given.text} if given else {}


def seed_in(bits: int, sampling: Sampling) -> int | None:
    return None if sampling.seed is None else sampling.seed % (1 << bits)


def pixel_dtype(reported: str, default: str) -> str:
    return reported if reported in ("float32", "bfloat16", "float16") else default


def launch_arguments(server_info: Any) -> dict[str, Any]:
    return dict(getattr(server_info, "server_args", {}))
