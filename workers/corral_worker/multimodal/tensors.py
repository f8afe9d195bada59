"""Validates and reads the protocol's tensors, inline or in /dev/shm. A bad one raises `ValueError`."""

import contextlib
import math
import os
import re
import stat
from pathlib import Path

import numpy as np
from smg_grpc_proto.generated.common_pb2 import ShmHandle
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2 import MultimodalInputs, TensorData

from corral_common.shm import FOLDER
from corral_worker.raw import FLOAT_BYTES, RawTensor

_ITEM_BYTES = {
    **FLOAT_BYTES,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "float64": 8,
    "bool": 1,
}
MAX_DIMENSIONS = 16
# These bits are all set in an infinity or a NaN. `np.isfinite` will not do, since NumPy has no bfloat16.
_EXPONENT_BITS = {"float32": 0x7F80_0000, "bfloat16": 0x7F80, "float16": 0x7C00}
# POSIX allows one leading slash.
_SHM_NAME = re.compile(r"/?(\w[\w.-]{0,254})", re.ASCII)


def check_tensor(tensor: TensorData) -> None:
    _check_size(tensor, tensor.shm.nbytes if tensor.HasField("shm") else len(tensor.inline))


def read_floats(tensor: TensorData, shape: tuple[int, ...]) -> RawTensor:
    """Copies the data, and checks that it is finite and has this shape."""
    if tensor.dtype not in FLOAT_BYTES:
        raise ValueError(f"its dtype is {tensor.dtype[:20]!r}, not one of {', '.join(FLOAT_BYTES)}")
    if tuple(tensor.shape) != shape:
        raise ValueError(f"its shape is {tensor.shape[:MAX_DIMENSIONS]}, not {list(shape)}")
    if tensor.HasField("shm"):
        _check_size(tensor, tensor.shm.nbytes)
        data = _read_shm(tensor.shm)
    else:
        data = bytearray(tensor.inline)
        _check_size(tensor, len(data))
    bits, exponent = np.frombuffer(data, f"<u{FLOAT_BYTES[tensor.dtype]}"), _EXPONENT_BITS[tensor.dtype]
    if (bits & exponent).max() == exponent:
        raise ValueError("it has values that are not finite")
    return RawTensor(tensor.dtype, shape, memoryview(data))


def _check_size(tensor: TensorData, size: int) -> None:
    if tensor.HasField("remote"):
        raise ValueError("it must be inline or in shared memory")
    if tensor.dtype not in _ITEM_BYTES:
        raise ValueError(f"its dtype {tensor.dtype[:20]!r} is unknown")
    if len(tensor.shape) > MAX_DIMENSIONS:
        raise ValueError(f"it has more than {MAX_DIMENSIONS} dimensions")
    if size != (needed := math.prod(tensor.shape) * _ITEM_BYTES[tensor.dtype]):
        raise ValueError(f"it has {size} bytes, but its shape and dtype need {needed}")


def _read_shm(handle: ShmHandle) -> bytearray:
    path = _shm_path(handle)
    if path is None:
        raise ValueError("its shm name is not a plain file name")
    try:
        # A symlink could point outside /dev/shm, and opening a FIFO could block.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and handle.offset + handle.nbytes <= status.st_size:
                data = bytearray(handle.nbytes)
                file.seek(handle.offset)
                if file.readinto(data) == len(data):
                    return data
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    raise ValueError(f"{path} does not have {handle.nbytes} bytes at offset {handle.offset}")


class ShmFiles:
    """The /dev/shm files that a request names. The worker must remove them, even if it refuses the request."""

    def __init__(self, inputs: MultimodalInputs) -> None:
        tensors = (t for item in inputs.items for t in (item.encoder_input, *item.model_specific_tensors.values()))
        self._paths = {path for tensor in tensors if (path := _shm_path(tensor.shm))}

    def remove(self) -> None:
        while self._paths:
            with contextlib.suppress(OSError):
                self._paths.pop().unlink()


def _shm_path(handle: ShmHandle) -> Path | None:
    match = _SHM_NAME.fullmatch(handle.name)
    return FOLDER / match[1] if match else None
