"""gRPC's framing of messages and statuses."""

import re
import struct
import zlib
from collections.abc import Iterable
from urllib.parse import quote

from grpc import StatusCode

#: A byte that says whether the message is compressed, and four for its length.
PREFIX = struct.Struct(">BI")
ENCODINGS = ("identity", "deflate", "gzip")
_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_UNIT_SECS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_UNESCAPED = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS

Headers = Iterable[tuple[str, str]]


class Status(Exception):
    """Ends a call."""

    def __init__(self, code: StatusCode, details: str = "", metadata: Headers = ()) -> None:
        super().__init__(details)
        self.trailers = [("grpc-status", str(code.value[0])), *metadata]
        if details:
            self.trailers.append(("grpc-message", quote(details, _UNESCAPED, errors="replace")))


def timeout_secs(header: str) -> float | None:
    match = _TIMEOUT.fullmatch(header)
    return int(match[1]) * _UNIT_SECS[match[2]] if match else None


def check_size(body: bytearray, limit: int) -> None:
    """For the part of a request that has come so far."""
    if len(body) < PREFIX.size:
        return
    _, size = PREFIX.unpack_from(body)
    if size > limit:
        raise _too_large(str(size), limit)
    if len(body) > PREFIX.size + size:
        raise Status(StatusCode.INTERNAL, "this method takes one message")


def read_message(body: bytearray, encoding: str, limit: int) -> bytes | memoryview:
    if len(body) < PREFIX.size or len(body) != PREFIX.size + PREFIX.unpack_from(body)[1]:
        raise Status(StatusCode.INTERNAL, "the request ended before its message did")
    data = memoryview(body)[PREFIX.size :]
    if not body[0]:
        return data
    if encoding not in ENCODINGS:
        raise Status(StatusCode.UNIMPLEMENTED, f"unsupported compression; supported: {', '.join(ENCODINGS)}")
    decompressor = zlib.decompressobj(_ZLIB_OR_GZIP)
    try:
        plain = decompressor.decompress(data, limit + 1)
    except zlib.error as error:
        raise Status(StatusCode.INTERNAL, f"cannot decompress the request: {error}") from None
    if len(plain) > limit:
        raise _too_large("more", limit)
    if not decompressor.eof:
        raise Status(StatusCode.INTERNAL, "cannot decompress the request: it is cut short")
    return plain


def _too_large(size: str, limit: int) -> Status:
    # grpcio's words, by which routers tell this from a full queue.
    return Status(StatusCode.RESOURCE_EXHAUSTED, f"Received message larger than max ({size} vs. {limit})")
