"""Counting a JSON body's values before it is decoded, which holds the GIL and takes 40 to 200 bytes for each."""

from collections.abc import Iterator
from typing import NamedTuple

from corral.prompts.cancelling import stop_if_cancelled

MAX_CONTAINERS = 500_000
_MAX_STRINGS = 500_000
_MAX_DECODED_VALUES = 2_500_000
_STEP_BYTES = 256 << 10
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class JsonSize(NamedTuple):
    #: Keys too.
    strings: int = 0
    containers: int = 0
    #: The entries of all lists and objects.
    values: int = 0

    def excess(self, *, is_decoded: bool) -> str | None:
        """The limit that it is past. A body that is only passed on may have any number of token ids."""
        if self.strings > _MAX_STRINGS:
            return f"more than {_MAX_STRINGS} strings"
        if self.containers > MAX_CONTAINERS:
            return f"more than {MAX_CONTAINERS} brackets"
        if is_decoded and self.values > _MAX_DECODED_VALUES:
            return f"more than {_MAX_DECODED_VALUES} values"
        return None


UNCOUNTED = JsonSize()


def measure(body: bytes) -> JsonSize:
    """Stops at the first limit that is passed. A body too short to pass any is not counted."""
    if len(body) <= 2 * MAX_CONTAINERS:
        return UNCOUNTED
    size, quotes = JsonSize(), 0
    for parts in _split_at_quotes(body):
        outside = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        containers = size.containers + outside.count(b"[") + outside.count(b"{")
        size = JsonSize(quotes // 2, containers, size.values + outside.count(b","))
        if size.excess(is_decoded=False):
            break
    return size


def count_characters(body: bytes) -> int:
    """Of its strings, erring on the low side."""
    count = quotes = 0
    for parts in _split_at_quotes(body):
        inside = b"".join(parts[1 - quotes % 2 :: 2]).translate(None, _CONTINUATION_BYTES)
        quotes += len(parts) - 1
        # Two escapes that begin like this may be one character.
        halves = inside.count(b"\\ud") + inside.count(b"\\uD")
        count += len(inside) - inside.count(b"\\") - 4 * inside.count(b"\\u") - halves
    return count


def _split_at_quotes(body: bytes) -> Iterator[list[bytes]]:
    """A piece at a time, without escaped quotes and backslashes."""
    escape = b""
    for start in range(0, len(body), _STEP_BYTES):
        stop_if_cancelled()
        piece = escape + body[start : start + _STEP_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        yield piece.split(b'"')
