import asyncio
import hashlib
import json
import socket
import subprocess
import sys
from random import Random

import pytest
import requests
from grpc import StatusCode
from grpc.aio import AioRpcError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from safetensors.torch import load_file, save_file
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from tests.support.smg import Smg
from tests.support.waiting import wait_for
from tests.worker.hub import MODEL, serve_hub
from tests.worker.local import copy_model, edit_json
from tests.worker.process import read_all, refusal, request


async def test_a_hub_model_loads_behind_an_open_port_and_then_needs_no_hub(launch, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path / "model")
    (folder / "pytorch_model.bin").write_bytes(b"not needed")
    (folder / "merges.txt").write_bytes(Random(0).randbytes(150_000))
    with serve_hub(folder, tmp_path / "home") as hub:
        hub.open.clear()
        client = launch.client("--model", MODEL, env=hub.env)
        assert await client.standard_health() == "NOT_SERVING"
        for call in (
            client.health(),
            client.complete(request()),
            client.load(),
            client.abort("a"),
            client.stub.GetModelInfo(pb.GetModelInfoRequest()),
            client.stub.GetServerInfo(pb.GetServerInfoRequest()),
            read_all(client.stub.GetTokenizer(common_pb2.GetTokenizerRequest())),
        ):
            assert await refusal(call, StatusCode.UNAVAILABLE) == f"loading {MODEL}"
        hub.open.set()
        await client.until_healthy()
        assert set(hub.downloaded) == {path.name for path in folder.iterdir()} - {"pytorch_model.bin"}

        hub.open.clear()  # from here on it never answers
        again = await launch.healthy("--model", MODEL, env=hub.env)

    info = await again.stub.GetModelInfo(pb.GetModelInfoRequest())
    assert info.served_model_name == info.tokenizer_path == MODEL
    chunks = await read_all(again.stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    assert [(len(chunk.data), chunk.sha256) for chunk in chunks[:-1]] == [(65536, "")] * 2
    assert chunks[-1].sha256 == hashlib.sha256(b"".join(chunk.data for chunk in chunks)).hexdigest()


async def test_the_models_defaults_apply_and_the_context_fits_the_cache(launch, roomy, tmp_path):
    edit_json(copy_model(roomy, tmp_path) / "generation_config.json", top_k=1, temperature=3.0, eos_token_id=[7])
    client = await launch.healthy(env={"CORRAL_MODEL": str(tmp_path), "CORRAL_CACHE_MB": "1"})
    info = await client.stub.GetModelInfo(pb.GetModelInfoRequest())
    assert json.loads(info.default_sampling_params_json) == {"top_k": 1, "temperature": 3.0}
    assert (info.eos_token_ids, info.max_context_length) == ([2, 7], 2048)
    assert "context length reduced from 1000000 to 2048" in client.process.stderr

    greedy = await client.complete(request())
    assert await client.complete(request(temperature=None)) == greedy
    assert await client.complete(request(temperature=None, top_k=-1, sampling_seed=0)) != greedy

    # Each of these needs the whole cache.
    limits = (None, 100)
    for complete in await asyncio.gather(*(client.complete(request([5] * 2040, max_new_tokens=n)) for n in limits)):
        assert (complete.finish_reason, complete.completion_tokens) == ("length", 8)


async def test_a_worker_whose_warm_up_fails_never_serves(launch, tiny, tmp_path):
    weights = load_file(tiny / "model.safetensors")
    weights["model.norm.weight"][0] = float("nan")
    save_file(weights, copy_model(tiny, tmp_path / "model") / "model.safetensors")
    with serve_hub(tmp_path / "model", tmp_path / "home") as hub:
        hub.open.clear()  # until the watch, which is told of every change, has begun
        client = launch.client("--model", MODEL, env=hub.env)
        statuses = set()
        with pytest.raises(AioRpcError):
            async for reply in HealthStub(client.channel).Watch(HealthCheckRequest()):
                statuses.add(reply.status)
                hub.open.set()
    assert statuses == {HealthCheckResponse.NOT_SERVING}
    assert "warm-up failed" in await client.process.error_line()


async def test_a_port_in_use(launch, tiny):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        process = launch.process("--model", tiny, "--port", port)
        assert await process.error_line() == f"Error: cannot listen on 127.0.0.1:{port}: Address already in use"
    assert process.popen.stdout.read() == ""


async def test_ipv6(launch, tiny):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    client = launch.client("--model", tiny, "--host", "::1")
    assert client.process.address.startswith("[::1]:")
    assert await client.standard_health()


async def test_what_cannot_be_loaded_is_one_line(launch, tiny, tmp_path):
    corrupt = copy_model(tiny, tmp_path / "corrupt")
    (corrupt / "model.safetensors").write_bytes(b"garbage")
    quantized = copy_model(tiny, tmp_path / "quantized")
    (quantized / "hf_quant_config.json").touch()
    shortened = copy_model(tiny, tmp_path / "shortened", num_hidden_layers=1)
    with serve_hub(quantized, tmp_path / "home") as hub:
        cases = {
            f"{tmp_path / 'absent'} not found": ("--model", tmp_path / "absent"),
            "corral/absent not found": ("--model", "corral/absent"),
            "has the file hf_quant_config.json": ("--model", MODEL),
            "cannot read checkpoint": ("--model", corrupt),
            "which the model in config.json does not use": ("--model", shortened),
            "needs a vision model": ("--model", tiny, "--role", "encode", "--bootstrap-port", 0),
            "cuda:99 is not available": ("--model", tiny, "--device", "cuda:99"),
            "4096 is more than the model's 2048": ("--model", tiny, "--context-length", 4096),
        }
        processes = {message: launch.process(*arguments, env=hub.env) for message, arguments in cases.items()}
        for message, process in processes.items():
            assert message in await process.error_line()
        assert "model.safetensors" not in hub.downloaded


async def test_corral_shows_why_a_worker_waits_and_smg_waits_for_its_name(launch, tiny, tmp_path, corral, cleanup):
    with serve_hub(tiny, tmp_path) as hub:
        hub.open.clear()
        url = f"grpc://{launch.process('--model', MODEL, env=hub.env).address}"
        smg = Smg("--enable-igw", "--worker-startup-check-interval", 1)
        cleanup.callback(smg.kill)
        assert requests.post(f"{smg.url}/workers", json={"url": url}, timeout=60).ok
        worker_id = corral.post_worker(url)["worker_id"]
        wait_for(lambda: f"loading {MODEL}" in json.dumps(corral.worker(worker_id)))
        assert corral.worker(worker_id)["status"] == "pending"
        hub.open.set()
        corral.wait_worker(worker_id, status="ready")
    smg.wait_models([MODEL])


async def test_without_the_extra_it_says_what_to_install(launch):
    process = launch.process(prelude="import sys; sys.modules['torch'] = None")
    assert "torch is missing; install Corral's `worker` extra" in await process.error_line()


def test_importing_the_command_needs_only_click():
    script = (
        "import sys; before = set(sys.modules); import corral_worker.cli;"
        "print(*sorted({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "click",
        "corral_common",
        "corral_worker",
    ]
