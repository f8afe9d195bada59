"""The tokenizer as routers fetch it: a flat ZIP, in chunks."""

import hashlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from corral_worker.models.files import METADATA_FILES, has_vocabulary

CHUNK_BYTES = 64 * 1024


def pack_tokenizer(folder: Path) -> bytes | None:
    """The archive holds no file times, so workers with the same files report the same hash."""
    if not has_vocabulary(folder):
        return None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in METADATA_FILES:
            if (folder / name).is_file():
                archive.writestr(zipfile.ZipInfo(name), (folder / name).read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def split_archive(archive: bytes) -> Iterator[GetTokenizerChunk]:
    for start in range(0, len(archive), CHUNK_BYTES):
        end = start + CHUNK_BYTES
        digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
        yield GetTokenizerChunk(data=archive[start:end], sha256=digest)
