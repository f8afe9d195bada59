from dataclasses import dataclass

from corral_worker.models.config import ModelConfig
from corral_worker.scheduler.engine import Engine
from corral_worker.server.grammars import Grammars


@dataclass(frozen=True)
class LoadedModel:
    """A warmed-up engine, and what the server says about it."""

    engine: Engine
    config: ModelConfig
    grammars: Grammars
    path: str  # a hub name or an absolute folder
    tokenizer_archive: bytes | None
    context_length: int
    cache_tokens: int
    cache_bytes: int
    weight_bytes: int
    device: str
    dtype: str
    kernels: str
