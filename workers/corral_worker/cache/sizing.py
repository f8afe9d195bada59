"""How much memory the KV cache may take, when the operator has not said."""

from contextlib import suppress
from pathlib import Path

import torch

from corral_worker.models.config import ModelConfig

_GPU_FILL = 0.9
# Main memory has other users, and a CPU could not work through more context than this holds.
_CPU_FILL = 0.25
_MOST_CPU_BYTES = 2 << 30
# The copies of a row of float32 logits that sampling makes.
_LOGIT_COPIES = 10


def spare_bytes(device: torch.device, share: float, weight_bytes: int, step_bytes: int) -> int:
    """Asked once the weights are loaded. `share` is this worker's part of the device."""
    if device.type == "cpu":
        return int(min(_available_ram() * _CPU_FILL, _MOST_CPU_BYTES) * share)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(int(min(free, total * share - weight_bytes) * _GPU_FILL) - step_bytes, 0)


def step_bytes(config: ModelConfig, dtype: torch.dtype, tokens: int, requests: int) -> int:
    """A generous guess at the memory that the largest step needs."""
    per_token = 8 * max(config.hidden_size, config.heads * config.head_size) + 4 * config.intermediate_size
    return tokens * per_token * dtype.itemsize + requests * config.vocab_size * 4 * _LOGIT_COPIES


def _available_ram() -> int:
    limits = []
    with suppress(OSError, IndexError):
        limits.append(int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10)
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=int(_MOST_CPU_BYTES / _CPU_FILL))
