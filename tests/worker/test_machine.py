"""What the worker makes of the machine that it finds."""

import pytest
import torch

from corral_worker.engine import device
from corral_worker.errors import StartupError
from corral_worker.process import available_memory
from corral_worker.server import worker

GIB = 1 << 30


@pytest.fixture
def device_files(tmp_path, monkeypatch):
    """A machine on which CUDA does not start."""

    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020)")

    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


@pytest.mark.parametrize("sign", ["device file", "driver"])
def test_a_gpu_that_cannot_be_used_stops_the_worker(device_files, monkeypatch, sign):
    assert device.choose_device("auto").type == "cpu"
    if sign == "driver":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    else:
        (device_files / "nvidia3").touch()
    for name in ("auto", "cuda"):
        with pytest.raises(StartupError, match=r"has a GPU.*driver on your system is too old.*--device cpu"):
            device.choose_device(name)
    assert device.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("memory.max", GIB // 8),
        ("memory/memory.limit_in_bytes", GIB // 8),
        ("a.slice/memory.max", GIB // 8),
        ("", None),
    ],
)
def test_memory_is_the_least_of_the_hosts_and_the_containers(tmp_path, name, limit):
    files = {"proc/meminfo": "MemAvailable: 1048576 kB\n", "proc/self/cgroup": "0::/a.slice/b.service\n"}
    files |= {"sys/fs/cgroup/a.slice/b.service/memory.max": "max\n"} | (
        {f"sys/fs/cgroup/{name}": limit} if name else {}
    )
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(str(text))
    assert available_memory(tmp_path) == (limit or GIB)


@pytest.mark.parametrize(("cache", "memory", "expected"), [(56, 32, 8), (56, 512, 56), (0, 32, 1), (0, 2, 0.5)])
def test_the_transfer_buffer_fits_the_hosts_memory(monkeypatch, cache, memory, expected):
    monkeypatch.setattr(worker, "available_memory", lambda: memory * GIB)
    assert worker.default_buffer_bytes(cache * GIB) == expected * GIB
