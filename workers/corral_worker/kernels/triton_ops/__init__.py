"""The kernels in Triton. A decode reads its lengths on the device, so that a CUDA graph can replay it."""

from torch import Tensor

from corral_worker.kernels.base import Batch, PagedAttention
from corral_worker.kernels.triton_ops import decode, elementwise, prefill, rotary, sampling


class TritonKernels:
    name = "triton"

    add_rms_norm = staticmethod(elementwise.add_rms_norm)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    silu_and_multiply = staticmethod(elementwise.silu_and_multiply)
    draw = staticmethod(sampling.draw)

    def paged_attention(self, batch: Batch) -> PagedAttention:
        return _Attention(batch)


class _Attention:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._decodes = batch, batch.decodes
        self._parts: decode.Parts | None = None

    def __call__(self, queries: Tensor, cache: Tensor) -> Tensor:
        batch, out = self._batch, queries.new_empty(queries.shape)
        if self._decodes:
            self._parts = self._parts or decode.split(batch.positions[: self._decodes] + 1, cache.shape[1] // 2)
            decode.attend(batch, self._parts, queries, cache, out)
        if self._decodes < len(batch.query_lengths):
            prefill.attend(batch, self._decodes, queries, cache, out)
        return out
