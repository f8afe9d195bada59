"""Scripted engines with the quirks of the five real gRPC servicers, for faults and exact token sequences."""

from .base import ANSWER, EOS
from .mlx import Mlx
from .sglang import Sglang
from .tokenspeed import TokenSpeed
from .trtllm import Trtllm
from .vllm import Vllm

__all__ = ["ANSWER", "EOS", "KINDS", "GrpcEngine"]

_ENGINES = {engine.kind: engine for engine in (Sglang, Vllm, Trtllm, Mlx, TokenSpeed)}
KINDS = tuple(_ENGINES)


def GrpcEngine(tokenizer_folder, model="test-model", *, kind="tokenspeed", **options):
    """An engine that is not yet started. `base.ScriptedEngine` lists the options and what a test may set."""
    return _ENGINES[kind](tokenizer_folder, model, **options)
