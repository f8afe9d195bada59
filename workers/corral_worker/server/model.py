from dataclasses import dataclass
from typing import Protocol

from corral_worker.models.config import ModelConfig
from corral_worker.raw import RawTensor
from corral_worker.scheduler.engine import Engine
from corral_worker.server.grammars import Grammars


class Tower(Protocol):
    tiles_at_once: int

    def run(self, pixels: RawTensor) -> RawTensor:
        """The embeddings of some tiles. It blocks."""


@dataclass(frozen=True)
class LoadedModel:
    """The warmed-up parts that this worker's role needs, and what the server says about them."""

    engine: Engine | None  # an encode worker has none
    tower: Tower | None
    fingerprint: str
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
