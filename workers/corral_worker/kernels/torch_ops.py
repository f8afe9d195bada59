"""The ops in plain PyTorch."""

from torch import Tensor
from torch.nn import functional

from corral_worker.kernels.base import Batch, HeadNorm, PagedAttention, Rotation
from corral_worker.kernels.torch_attention import GatheredAttention

# Past this, keys no longer stay in a core's cache for the heads that share them.
_LONGEST_SPARSE_CONTEXT = 1024


class TorchKernels:
    name = "torch"

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(residual.add_(x), weight.shape, weight, eps)

    def rotate_and_store(
        self, qkv: Tensor, norm: HeadNorm | None, rotation: Rotation, cache: Tensor, slots: Tensor
    ) -> Tensor:
        stored_heads = cache.shape[1]
        queries_and_keys = qkv[:, : -(stored_heads // 2)]
        if norm:
            queries_and_keys.copy_(
                functional.rms_norm(queries_and_keys, qkv.shape[-1:], eps=norm.eps).mul_(norm.weight)
            )
        swapped = queries_and_keys.roll(qkv.shape[-1] // 2, dims=-1)
        queries_and_keys.mul_(rotation.cos).addcmul_(swapped, rotation.sin)
        cache.index_copy_(0, slots, qkv[:, -stored_heads:])
        return qkv[:, :-stored_heads]

    def paged_attention(self, batch: Batch) -> PagedAttention:
        is_short = max(batch.context_lengths[: batch.decodes], default=0) <= _LONGEST_SPARSE_CONTEXT
        return GatheredAttention(batch, gathers_decodes=not (batch.slots.is_cpu and is_short))

    def silu_and_multiply(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)
