"""Builds the model's input tensors from a step's chunks."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from corral_worker.copies import upload, upload_ints
from corral_worker.engine.page_pool import pages_for
from corral_worker.engine.plan import Decodes, Ints
from corral_worker.engine.request import Chunk
from corral_worker.engine.request_table import RequestTable
from corral_worker.kernels import PAGE_SIZE
from corral_worker.kernels.base import Batch, ImageRows


def build_batch(decodes: Decodes, chunks: Sequence[Chunk], table: RequestTable) -> Batch:
    """`chunks` must be in a plan's order."""
    count, stride = len(decodes.requests), table.pages.shape[1]
    page_numbers, offsets = np.divmod(decodes.positions, PAGE_SIZE)
    # A decode writes only its current page to the table, and a chunk all of its request's.
    columns = [
        (
            decodes.rows,
            decodes.positions,
            decodes.pages * PAGE_SIZE + offsets,
            decodes.rows * stride + page_numbers,
            decodes.pages,
        )
    ]
    columns += (_chunk_columns(chunk, stride) for chunk in chunks)
    chunk_lengths = [len(chunk.tokens) for chunk in chunks]
    chunk_rows = list(accumulate(chunk_lengths, initial=count))
    chunk_logit_rows = [end - 1 for chunk, end in zip(chunks, chunk_rows[1:], strict=True) if chunk.samples]
    context_lengths = (decodes.positions + 1).tolist() + [chunk.start + len(chunk.tokens) for chunk in chunks]

    rows, positions, slots, places, pages, first_rows, logit_rows, known_tokens = upload_ints(
        table.device,
        *(map(np.concatenate, zip(*columns, strict=True)) if chunks else columns[0]),
        _after_range(count, chunk_rows),
        _after_range(count, chunk_logit_rows),
        [token for chunk in chunks for token in chunk.tokens],
    )
    table.write_pages(places, pages)
    return Batch(
        tokens=_tokens(table, rows, count, known_tokens),
        positions=positions,
        slots=slots,
        page_table=table.pages[:, : pages_for(max(context_lengths))].index_select(0, rows),
        first_rows=first_rows,
        logit_rows=logit_rows,
        query_lengths=[1] * count + chunk_lengths,
        context_lengths=context_lengths,
        images=_image_rows(chunks, chunk_rows, table.device),
    )


def slots_of(pages: list[int], start: int, stop: int) -> Ints:
    """Where in the cache a sequence's tokens from `start` to `stop` are."""
    page_numbers, offsets = np.divmod(np.arange(start, stop), PAGE_SIZE)
    slots: Ints = np.array(pages)[page_numbers] * PAGE_SIZE + offsets
    return slots


def _chunk_columns(chunk: Chunk, stride: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    row, end = chunk.request.row, chunk.start + len(chunk.tokens)
    pages = chunk.pages[: pages_for(end)]
    places = row * stride + np.arange(len(pages))
    return np.array([row]), np.arange(chunk.start, end), slots_of(pages, chunk.start, end), places, np.array(pages)


def _after_range(count: int, values: list[int]) -> Ints:
    numbers = np.arange(count + len(values))
    numbers[count:] = values
    return numbers


def _tokens(table: RequestTable, rows: Tensor, decodes: int, known_tokens: Tensor) -> Tensor:
    if not len(known_tokens):
        return table.last_tokens.index_select(0, rows)
    return torch.cat([table.last_tokens.index_select(0, rows[:decodes]), known_tokens])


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
