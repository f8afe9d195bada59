"""Moves KV between the cache and host memory, on a thread and a stream of its own, while steps go on."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from corral_worker.copies import record_event, upload_ints
from corral_worker.engine.batch import slots_of
from corral_worker.engine.device import memory_errors
from corral_worker.engine.request import KvCopy
from corral_worker.raw import RawTensor

STAGING_BYTES = 32 << 20


class KvCopier:
    """A GPU can copy only pinned memory in the background, and pinning is slow. So the KV passes through two pinned
    buffers in turn: the host copies one while the device copies the other.
    """

    def __init__(self, cache: Tensor) -> None:
        self._cache = cache
        self._backend: Any = torch.get_device_module(cache.device)
        self._stream = self._backend.Stream()
        self._thread = ThreadPoolExecutor(1, "kv-copies", self._backend.set_device, (cache.device,))
        self._piece_tokens = max(STAGING_BYTES // cache[:, 0].nbytes, 1)

    def start(self, copy: KvCopy) -> Future[None]:
        # A step in flight may still write to pages that were freed, and that a restore has now got.
        return self._thread.submit(self._run, copy, record_event(self._cache.device))

    @cached_property
    def _staging(self) -> Tensor:
        size = self._piece_tokens * self._cache[:, 0].numel()
        return torch.empty(2, size, dtype=self._cache.dtype, pin_memory=not self._cache.is_cpu)

    @torch.inference_mode()
    @memory_errors()
    def _run(self, copy: KvCopy, earlier_steps: Any) -> None:
        start = copy.restore_from or 0
        with self._backend.stream(self._stream):
            try:
                (slots,) = upload_ints(self._cache.device, slots_of(copy.pages, start, copy.host_kv.tokens))
                if copy.restore_from is None:
                    copy.host_kv.kv = self._read(slots)
                elif len(slots):
                    assert copy.host_kv.kv
                    earlier_steps.wait()
                    self._write(slots, copy.host_kv.kv.to_torch()[:, start:])
            finally:
                record_event(self._cache.device).synchronize()

    def _read(self, slots: Tensor) -> RawTensor:
        """`[layers, tokens, 2 * kv_heads, head_size]`."""
        layers, _, *head_shape = self._cache.shape
        out = RawTensor.empty(str(self._cache.dtype).removeprefix("torch."), (layers, len(slots), *head_shape))
        arriving: list[tuple[Tensor, Tensor, Any]] = []
        for piece_slots, piece, buffer in self._pieces(slots, out.to_torch()):
            buffer.copy_(self._cache.index_select(1, piece_slots), non_blocking=True)
            copied = record_event(self._cache.device)
            _unload(arriving)
            arriving = [(piece, buffer, copied)]
        _unload(arriving)
        return out

    def _write(self, slots: Tensor, kv: Tensor) -> None:
        sent: list[Any] = []
        for piece_slots, piece, buffer in self._pieces(slots, kv):
            if len(sent) == 2:
                sent.pop(0).synchronize()
            self._cache.index_copy_(1, piece_slots, buffer.copy_(piece).to(self._cache.device, non_blocking=True))
            sent.append(record_event(self._cache.device))

    def _pieces(self, slots: Tensor, host: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The slots, the part of `host` and the staging buffer of each piece."""
        pairs = zip(slots.split(self._piece_tokens), host.split(self._piece_tokens, 1), strict=True)  # type: ignore[no-untyped-call]
        return [
            (piece_slots, piece, self._staging[number % 2, : piece.numel()].view(piece.shape))
            for number, (piece_slots, piece) in enumerate(pairs)
        ]


def _unload(arriving: list[tuple[Tensor, Tensor, Any]]) -> None:
    for piece, buffer, copied in arriving:
        copied.synchronize()
        piece.copy_(buffer)
