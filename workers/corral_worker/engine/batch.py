"""Builds the model's input tensors from a step's chunks."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from corral_worker.engine.request import Chunk
from corral_worker.kernels import PAGE_SIZE
from corral_worker.kernels.base import Batch, ImageRows


def decodes_first(chunks: Sequence[Chunk]) -> list[Chunk]:
    return sorted(chunks, key=lambda chunk: len(chunk.tokens) > 1)


def build_batch(chunks: Sequence[Chunk], device: torch.device) -> Batch:
    """`chunks` must be ordered by `decodes_first`."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    page_table = np.zeros((len(chunks), max(len(chunk.pages) for chunk in chunks)), np.int64)
    for row, chunk in zip(page_table, chunks, strict=True):
        span = range(chunk.start, chunk.start + len(chunk.tokens))
        tokens += chunk.tokens
        positions += span
        slots += (chunk.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in span)
        row[: len(chunk.pages)] = chunk.pages
        if chunk.samples:
            logit_rows.append(len(tokens) - 1)
    query_lengths = [len(chunk.tokens) for chunk in chunks]

    def tensor(values: object) -> torch.Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(device, non_blocking=True)

    return Batch(
        tokens=tensor(tokens),
        positions=tensor(positions),
        slots=tensor(slots),
        page_table=tensor(page_table),
        first_rows=tensor([0, *accumulate(query_lengths)]),
        logit_rows=tensor(logit_rows),
        query_lengths=query_lengths,
        context_lengths=[chunk.start + len(chunk.tokens) for chunk in chunks],
        images=_image_rows(chunks, device),
    )


def _image_rows(chunks: Sequence[Chunk], device: torch.device) -> ImageRows | None:
    rows: list[int] = []
    embeddings = []
    first_row = 0
    for chunk in chunks:
        end = chunk.start + len(chunk.tokens)
        for image in chunk.request.images if chunk.is_in_prompt else ():
            assert image.embedding
            for offset, tile in zip(image.offsets, image.embedding.to_torch(), strict=True):
                start, stop = max(offset, chunk.start), min(offset + len(tile), end)
                if start < stop:
                    rows += range(first_row + start - chunk.start, first_row + stop - chunk.start)
                    embeddings.append(tile[start - offset : stop - offset])
        first_row += len(chunk.tokens)
    return ImageRows(torch.tensor(rows, device=device), torch.cat(embeddings).to(device)) if rows else None
