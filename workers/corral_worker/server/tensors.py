"""Checks and decodes the protocol's tensors. Each function raises `ValueError`."""

import math

from smg_grpc_proto.generated.tokenspeed_scheduler_pb2 import TensorData

from corral_worker.raw import FLOAT_BYTES, RawTensor
from corral_worker.server import shared_memory

_ITEM_BYTES = {
    **FLOAT_BYTES,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "float64": 8,
    "bool": 1,
}
_MOST_DIMENSIONS = 16
# All set in an infinity or a NaN. NumPy has no bfloat16 to ask.
_EXPONENT_BITS = {"float32": 0x7F80_0000, "bfloat16": 0x7F80, "float16": 0x7C00}


def check_tensor(tensor: TensorData) -> None:
    _check_size(tensor, tensor.shm.nbytes if tensor.HasField("shm") else len(tensor.inline))


def read_floats(tensor: TensorData, shape: tuple[int, ...]) -> RawTensor:
    """Into memory of its own."""
    import numpy as np  # not before the port is bound

    if tensor.dtype not in FLOAT_BYTES:
        raise ValueError(f"its dtype is {tensor.dtype[:20]!r}, not one of {', '.join(FLOAT_BYTES)}")
    if tuple(tensor.shape) != shape:
        raise ValueError(f"its shape is {tensor.shape[:_MOST_DIMENSIONS]}, not {list(shape)}")
    if tensor.HasField("shm"):
        _check_size(tensor, tensor.shm.nbytes)
        data = shared_memory.read(tensor.shm)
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
    if len(tensor.shape) > _MOST_DIMENSIONS:
        raise ValueError(f"it has more than {_MOST_DIMENSIONS} dimensions")
    if size != (needed := math.prod(tensor.shape) * _ITEM_BYTES[tensor.dtype]):
        raise ValueError(f"it has {size} bytes, but its shape and dtype need {needed}")
