"""vLLM's HTTP and gRPC servers on a CPU, from the environment that `make test-engines` installs."""

import json
import os
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path

import grpc
import requests
from huggingface_hub import snapshot_download
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from tests.support.ports import HeldPort
from tests.support.processes import ROOT, Process
from tests.support.reference import SMOLLM
from tests.support.waiting import wait_for

PYTHON = ROOT / ".engines/vllm/bin/python"
CONTEXT_LENGTH = 1024
BLOCK_SIZE = 32
_START_SECS = 480
ENVIRONMENT = {
    "TORCHDYNAMO_DISABLE": 1,
    "OMP_NUM_THREADS": 1,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
    "SMG_VLLM_SERVICER_WARMUP": "off",
    "VLLM_SERVER_DEV_MODE": 1,  # for /reset_prefix_cache
    "PYTHONPATH": "",
    # The rest keep it off the network.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SMG_VLLM_SERVICER_KV_EVENTS": 0,
    "VLLM_NO_USAGE_STATS": 1,
    "DO_NOT_TRACK": 1,
    "HF_HUB_OFFLINE": 1,
}
FLAGS = (
    *("--dtype", "float32", "--enforce-eager", "--distributed-executor-backend", "uni"),
    *("--max-model-len", CONTEXT_LENGTH, "--block-size", BLOCK_SIZE, "--max-num-seqs", 8),
    *("--kv-cache-memory-bytes", 256 << 20, "--gpu-memory-utilization", 0.1),
)


class Vllm(Process):
    def __init__(self, module, folder, model, *flags):
        assert PYTHON.exists(), "vLLM is not installed: run `make test-engines`"
        self.model, self._port = model, HeldPort()
        self.authority = self._port.authority
        address = ("--host", self._port.host, "--port", self._port.port)
        served = ("--model", folder, "--served-model-name", model)
        # In a process group of its own, so that its engine core ends with it.
        super().__init__(["setsid", PYTHON, "-m", module, *address, *served, *FLAGS, *flags], ENVIRONMENT)

    def wait_ready(self):
        def is_ready():
            assert self.is_running, f"vLLM ended:\n{self.output}"
            with suppress(requests.RequestException, grpc.RpcError):
                return self._is_healthy()

        wait_for(is_ready, lambda: f"vLLM to start:\n{self.output}", _START_SECS)
        return self

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.kill()
        self._port.close()


class VllmHttp(Vllm):
    def __init__(self, *arguments):
        super().__init__("vllm.entrypoints.openai.api_server", *arguments, "--enable-prompt-tokens-details")
        self.url = f"http://{self.authority}"

    def _is_healthy(self):
        return requests.get(f"{self.url}/health", timeout=5).ok


class VllmGrpc(Vllm):
    def __init__(self, *arguments):
        super().__init__("vllm.entrypoints.grpc_server", *arguments)
        self.url = f"grpc://{self.authority}"

    def _is_healthy(self):
        with grpc.insecure_channel(self.authority) as channel:
            return VllmEngineStub(channel).HealthCheck(pb.HealthCheckRequest(), timeout=5).healthy


@cache
def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def smollm():
    return download(SMOLLM)


def write_thinking_model(folder):
    """SmolLM2, with two of its spare tokens renamed to the tags that a reasoning parser looks for."""
    tags = {"<issue_start>": "<think>", "<issue_closed>": "</think>"}
    for path in smollm().iterdir():
        if path.suffix == ".json":
            text = path.read_text()
            for spare, tag in tags.items():
                text = text.replace(json.dumps(spare), json.dumps(tag))
            (folder / path.name).write_text(text)
        elif path.is_file():
            (folder / path.name).symlink_to(path)
    return folder
