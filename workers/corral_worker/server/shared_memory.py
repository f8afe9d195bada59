"""Tensors that a router on this host has left in /dev/shm. The worker reads each file once, and removes it."""

import contextlib
import os
import re
import stat
from pathlib import Path

from smg_grpc_proto.generated.common_pb2 import ShmHandle
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2 import MultimodalInputs

from corral_common.shm import FOLDER

# One leading slash is how POSIX spells these names.
_NAME = re.compile(r"/?(\w[\w.-]{0,254})", re.ASCII)


def read(handle: ShmHandle) -> bytearray:
    """Raises `ValueError`."""
    path = _path(handle)
    if path is None:
        raise ValueError("its shm name is not a plain file name")
    try:
        # A link could lead anywhere, and opening a pipe could block.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and handle.offset + handle.nbytes <= status.st_size:
                data = bytearray(handle.nbytes)
                file.seek(handle.offset)
                if file.readinto(data) == len(data):
                    return data
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    raise ValueError(f"{path} has no {handle.nbytes} bytes at offset {handle.offset}")


class SharedFiles:
    """Those that one request names."""

    def __init__(self, inputs: MultimodalInputs) -> None:
        tensors = (t for item in inputs.items for t in (item.encoder_input, *item.model_specific_tensors.values()))
        self._paths = {path for tensor in tensors if (path := _path(tensor.shm))}

    def remove(self) -> None:
        while self._paths:
            with contextlib.suppress(OSError):
                self._paths.pop().unlink()


def _path(handle: ShmHandle) -> Path | None:
    match = _NAME.fullmatch(handle.name)
    return FOLDER / match[1] if match else None
