"""What `loader` hands to the server. Unlike `loader`, it does not import torch."""

from dataclasses import dataclass
from typing import Protocol

from corral_worker.engine.engine import Engine
from corral_worker.engine.grammar import GrammarCompiler
from corral_worker.models.config import ModelConfig
from corral_worker.raw import RawTensor


class VisionTower(Protocol):
    max_batch_tiles: int

    def run(self, pixels: RawTensor) -> RawTensor:
        """Compute the embeddings of some tiles. Blocks."""


@dataclass(frozen=True)
class LoadedModel:
    """The warmed-up parts of the model that this worker's role needs, and their description."""

    engine: Engine | None  # an encode worker has none
    tower: VisionTower | None
    fingerprint: str
    config: ModelConfig
    grammars: GrammarCompiler
    path: str  # a hub name or an absolute folder
    tokenizer_archive: bytes | None
    context_length: int
    cache_tokens: int
    cache_bytes: int
    weight_bytes: int
    device: str
    dtype: str
    kernels: str
