"""The page tables of the running requests, kept on the device from step to step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from corral_worker.copies import upload_ints


@dataclass(slots=True)
class _Row:
    pages: list[int]  # keeps the list alive, so that no other gets its id
    number: int
    uploaded: int = 0


class PageTable:
    """A request's list of pages only grows, so a step uploads just the pages that are new."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._table = torch.zeros(0, 0, dtype=torch.int64, device=device)
        self._rows: dict[int, _Row] = {}  # by the id of the list

    def select(self, page_lists: Sequence[list[int]]) -> Tensor:
        """A row for each list, padded with any pages. The lists that are left out are forgotten."""
        # Empty until the end, so that after an exception everything is uploaded again.
        known, self._rows = self._rows, {}
        found = [known.get(id(pages)) for pages in page_lists]
        taken = {row.number for row in found if row}
        free = (number for number in count() if number not in taken)
        rows = [row or _Row(pages, next(free)) for row, pages in zip(found, page_lists, strict=True)]
        width = max(map(len, page_lists))
        self._reserve(len(rows), width)

        places: list[int] = []
        new_pages: list[int] = []
        stride = self._table.shape[1]
        for row in [row for row in rows if row.uploaded < len(row.pages)]:
            places += range(row.number * stride + row.uploaded, row.number * stride + len(row.pages))
            new_pages += row.pages[row.uploaded :]
            row.uploaded = len(row.pages)
        numbers, at, values = upload_ints(self.device, [row.number for row in rows], places, new_pages)
        self._table.view(-1).index_copy_(0, at, values)
        self._rows = {id(row.pages): row for row in rows}
        return self._table[:, :width].index_select(0, numbers)

    def _reserve(self, rows: int, width: int) -> None:
        old = self._table
        if rows > len(old) or width > old.shape[1]:
            shape = [1 << (max(sizes) - 1).bit_length() for sizes in zip((rows, width), old.shape, strict=True)]
            table = old.new_zeros(shape)
            table[: len(old), : old.shape[1]] = old
            self._table = table
