"""Builds the model's input tensors from a step's chunks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from corral_worker.copies import upload, upload_ints
from corral_worker.engine.page_table import PageTable
from corral_worker.engine.request import PENDING_TOKEN, Chunk
from corral_worker.kernels import PAGE_SIZE
from corral_worker.kernels.base import Batch, ImageRows


class LastTokens(NamedTuple):
    """What the last step sampled, on the device, and each request's place in that."""

    tokens: torch.Tensor
    places: Mapping[int, int]  # by `id`, so that an idle worker keeps no request's images alive


def decodes_first(chunks: Sequence[Chunk]) -> list[Chunk]:
    return [chunk for chunk in chunks if len(chunk.tokens) == 1] + [chunk for chunk in chunks if len(chunk.tokens) > 1]


def build_batch(chunks: Sequence[Chunk], table: PageTable, last: LastTokens | None = None) -> Batch:
    """`chunks` must be ordered by `decodes_first`. `last` is needed if any has a `PENDING_TOKEN`."""
    query_lengths = [len(chunk.tokens) for chunk in chunks]
    decodes = chunks[: query_lengths.count(1)]
    tokens = [chunk.tokens[0] for chunk in decodes]
    positions = [chunk.start for chunk in decodes]
    slots = [chunk.pages[chunk.start // PAGE_SIZE] * PAGE_SIZE + chunk.start % PAGE_SIZE for chunk in decodes]
    pending = [row for row, token in enumerate(tokens) if token == PENDING_TOKEN]
    sources = [last.places[id(chunks[row].request)] for row in pending] if last else []
    for chunk in chunks[len(decodes) :]:
        end = chunk.start + len(chunk.tokens)
        tokens += chunk.tokens
        positions += range(chunk.start, end)
        slots += slots_of(chunk.pages, chunk.start, end)
    first_rows = [0, *accumulate(query_lengths)]
    logit_rows = [end - 1 for chunk, end in zip(chunks, first_rows[1:], strict=True) if chunk.samples]

    *inputs, pending_at, sources_at = upload_ints(
        table.device, tokens, positions, slots, first_rows, logit_rows, pending, sources
    )
    if last and pending:
        inputs[0].index_copy_(0, pending_at, last.tokens.index_select(0, sources_at))
    return Batch(
        tokens=inputs[0],
        positions=inputs[1],
        slots=inputs[2],
        page_table=table.select([chunk.pages for chunk in chunks]),
        first_rows=inputs[3],
        logit_rows=inputs[4],
        query_lengths=query_lengths,
        context_lengths=[chunk.start + len(chunk.tokens) for chunk in chunks],
        images=_image_rows(chunks, first_rows, table.device),
    )


def slots_of(pages: list[int], start: int, stop: int) -> list[int]:
    """Where in the cache a sequence's tokens from `start` to `stop` are."""
    first_page, skipped = divmod(start, PAGE_SIZE)
    spanned = np.array(pages[first_page : stop // PAGE_SIZE + 1], np.int64)
    slots = (spanned[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[skipped : skipped + stop - start]
    return list(slots.tolist())


def _image_rows(chunks: Sequence[Chunk], first_rows: list[int], device: torch.device) -> ImageRows | None:
    rows: list[int] = []
    embeddings = []
    for chunk, first_row in zip(chunks, first_rows, strict=False):
        if not (chunk.request.images and chunk.is_in_prompt):
            continue
        end = chunk.start + len(chunk.tokens)
        for image in chunk.request.images:
            assert image.embedding
            for offset, tile in zip(image.offsets, image.embedding.to_torch(), strict=True):
                start, stop = max(offset, chunk.start), min(offset + len(tile), end)
                if start < stop:
                    rows += range(first_row + start - chunk.start, first_row + stop - chunk.start)
                    embeddings.append(tile[start - offset : stop - offset])
    return ImageRows(upload_ints(device, rows)[0], upload(torch.cat(embeddings), device)) if rows else None
