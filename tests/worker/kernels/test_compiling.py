import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.worker.kernels.conftest import DEVICE

KERNELS = {
    "_add_rms_norm",
    "_silu_and_multiply",
    "_rotate_and_store",
    "_attend_part",
    "_join_parts",
    "_attend",
    "_draw",
}
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}  # sm_80's is that of its consumer kin


@pytest.mark.skipif(DEVICE.type == "cuda", reason="with a GPU, the kernels are run instead")
@pytest.mark.parametrize("target", SHARED_BYTES)
def test_every_kernel_compiles_fits_and_spills_nothing(target, tmp_path):
    # In a process of its own, since the interpreter cannot be turned off.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.worker.kernels.compiling", target]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3]))
    assert {(entry["kernel"], entry["head_size"]) for entry in report} == {(k, s) for k in KERNELS for s in (64, 128)}
    assert [entry for entry in report if entry["spilled"] or entry["shared"] > SHARED_BYTES[target]] == []
    if target != "gfx942":
        attention = [entry for entry in report if entry["kernel"] in ("_attend_part", "_attend")]
        assert all(len(entry["buffers"]) >= 2 <= min(entry["buffers"]) for entry in attention), "keys and values"
