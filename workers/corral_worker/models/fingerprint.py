"""Tells checkpoints apart, so that workers of different ones never use each other's embeddings or KV."""

from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

from corral_worker.models.config import ModelConfig

# Reading whole files would double the time to load. Training changes nearly every weight, so samples do.
_SAMPLES, _SAMPLE_BYTES = 256, 256


def fingerprint(config: ModelConfig, weights: Sequence[Path]) -> str:
    digest = blake2b(repr((config.rope_theta, config.rope_scaling, config.norm_eps)).encode(), digest_size=8)
    for path in weights:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
