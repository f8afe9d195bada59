"""The worker's decoding of tensors, against PyTorch's."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2 import TensorData

from corral_worker.multimodal.tensors import check_tensor, read_floats

FLOATS = ["float32", "bfloat16", "float16"]
# Random bytes would seldom make an infinity, or the largest finite number.
EDGES = st.sampled_from([0x00, 0x7B, 0x7C, 0x7F, 0x80, 0xFC, 0xFF])


@pytest.fixture(scope="module")
def torch():
    import torch  # not while tests are collected

    return torch


@settings(derandomize=True, max_examples=200, deadline=None)
@given(dtype=st.sampled_from(FLOATS), shape=st.lists(st.integers(1, 2), min_size=1, max_size=3), data=st.data())
def test_floats_are_read_exactly_if_all_are_finite(torch, dtype, shape, data):
    size = math.prod(shape) * getattr(torch, dtype).itemsize
    raw = bytes(data.draw(st.lists(EDGES | st.integers(0, 255), min_size=size, max_size=size)))
    tensor = TensorData(dtype=dtype, shape=shape, inline=raw)
    if torch.frombuffer(bytearray(raw), dtype=getattr(torch, dtype)).isfinite().all():
        read = read_floats(tensor, tuple(shape))
        assert (read.dtype, read.shape, bytes(read.data)) == (dtype, tuple(shape), raw)
    else:
        with pytest.raises(ValueError, match="not finite"):
            read_floats(tensor, tuple(shape))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    dtype=st.sampled_from([*FLOATS, "float64", "int64", "uint8", "bool", "", "complex"]),
    # The large ones multiply to 0 in 64 bits.
    shape=st.lists(st.sampled_from([0, 1, 2, 2**16, 2**31]), max_size=4),
    size=st.sampled_from([0, 1, 2, 3, 4, 8, 16]),
)
def test_a_tensor_is_refused_unless_its_bytes_fit_its_shape_and_dtype(torch, dtype, shape, size):
    def accepts(check, *arguments):
        try:
            check(TensorData(dtype=dtype, shape=shape, inline=bytes(size)), *arguments)
        except ValueError:
            return False
        return True

    fits = dtype not in ("", "complex") and size == math.prod(shape) * getattr(torch, dtype).itemsize
    assert accepts(check_tensor) == fits
    assert accepts(read_floats, (2,)) == (fits and dtype in FLOATS and shape == [2])


def test_a_tensor_may_have_16_dimensions():
    check_tensor(TensorData(dtype="uint8", shape=[1] * 16, inline=b"x"))
    with pytest.raises(ValueError, match="more than 16 dimensions"):
        check_tensor(TensorData(dtype="uint8", shape=[1] * 17, inline=b"x"))
