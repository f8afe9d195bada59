"""A Mooncake trace, whose rows have block ids in place of text."""

import hashlib
from itertools import groupby
from pathlib import Path

import msgspec

BLOCK_TOKENS = 512
CHARS_PER_TOKEN = 4

_LETTERS = b"abcdefghijklmnopqrstuvwxyz      " * 8  # one for each value of a byte


class Row(msgspec.Struct):
    timestamp: int  # ms
    input_length: int
    output_length: int
    hash_ids: list[int]

    def prompt(self) -> str:
        """Made from the block ids alone, so that a shared prefix is shared text."""
        size = BLOCK_TOKENS * CHARS_PER_TOKEN
        noise = b"".join(hashlib.shake_128(b"%d" % block).digest(size) for block in self.hash_ids)
        return noise[: self.input_length * CHARS_PER_TOKEN].translate(_LETTERS).decode()


def read_rows(path: Path, first: int, count: int) -> list[Row]:
    return [msgspec.json.decode(line, type=Row) for line in path.read_bytes().splitlines()[first : first + count]]


def spread_out(rows: list[Row]) -> list[Row]:
    """The trace's clock ticks about every 3 s. This spaces each tick's rows evenly until the next."""
    ticks = [list(group) for _, group in groupby(rows, lambda row: row.timestamp)]
    ends = [tick[0].timestamp for tick in ticks[1:]] + [rows[-1].timestamp]
    return [
        msgspec.structs.replace(row, timestamp=row.timestamp + (end - row.timestamp) * number // len(tick))
        for tick, end in zip(ticks, ends, strict=True)
        for number, row in enumerate(tick)
    ]
