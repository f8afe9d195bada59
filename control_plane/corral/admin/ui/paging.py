"""The part of a long list that one page shows."""

from collections.abc import Mapping
from dataclasses import dataclass

_SIZES = (50, 100, 250, 1000)


@dataclass(frozen=True)
class Paging:
    number: int
    size: int
    sizes = _SIZES

    @classmethod
    def read(cls, query: Mapping[str, str]) -> "Paging":
        number, size = (
            text if text.isdecimal() and len(text) < 7 else "0"
            for text in (query.get("page", ""), query.get("size", ""))
        )
        return cls(max(int(number), 1), int(size) if int(size) in _SIZES else _SIZES[0])

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def within(self, total: int) -> "Paging":
        """The last page, if the list has shrunk past this one."""
        return Paging(min(self.number, max(total - 1, 0) // self.size + 1), self.size)
