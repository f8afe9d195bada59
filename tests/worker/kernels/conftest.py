"""These tests run on a GPU if there is one, else in Triton's interpreter. They need only torch, triton and numpy."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton loads

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter cannot do arithmetic in bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def triton_kernels():
    from corral_worker.kernels.triton_ops import TritonKernels

    return TritonKernels()
