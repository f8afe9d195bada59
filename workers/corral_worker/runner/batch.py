"""Lays a step's chunks out as tensors."""

from collections.abc import Sequence

import torch

from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.kernels.base import Batch
from corral_worker.scheduler.request import Chunk


def build_batch(chunks: Sequence[Chunk], device: torch.device) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    for chunk in chunks:
        span = range(chunk.start, chunk.start + len(chunk.tokens))
        tokens += chunk.tokens
        positions += span
        slots += (chunk.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in span)
        if chunk.samples:
            logit_rows.append(len(tokens) - 1)
    most_pages = max(len(chunk.pages) for chunk in chunks)
    page_table = [chunk.pages + [0] * (most_pages - len(chunk.pages)) for chunk in chunks]

    def tensor(values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=device)

    return Batch(
        tokens=tensor(tokens),
        positions=tensor(positions),
        slots=tensor(slots),
        page_table=tensor(page_table),
        query_lengths=[len(chunk.tokens) for chunk in chunks],
        context_lengths=[chunk.start + len(chunk.tokens) for chunk in chunks],
        logit_rows=tensor(logit_rows),
    )
