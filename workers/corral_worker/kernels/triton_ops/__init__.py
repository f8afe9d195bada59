"""The kernels in Triton. A decode reads its lengths on the device, so that a CUDA graph can replay it."""

from functools import partial

from torch import Tensor

from corral_worker.kernels.base import Batch, PagedAttention
from corral_worker.kernels.triton_ops import decode, elementwise, prefill, rotary


class TritonKernels:
    name = "triton"

    add_rms_norm = staticmethod(elementwise.add_rms_norm)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    silu_and_multiply = staticmethod(elementwise.silu_and_multiply)

    def paged_attention(self, batch: Batch) -> PagedAttention:
        return partial(_attend, batch, batch.decodes)


def _attend(batch: Batch, decodes: int, queries: Tensor, cache: Tensor) -> Tensor:
    out = queries.new_empty(queries.shape)
    if decodes:
        decode.attend(batch, decodes, queries, cache, out)
    if decodes < len(batch.query_lengths):
        prefill.attend(batch, decodes, queries, cache, out)
    return out
