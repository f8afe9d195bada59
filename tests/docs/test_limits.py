"""The limits in docs/limits.md that no test of their own feature goes past."""

import asyncio
import mmap
import random
import sqlite3
import time
from contextlib import closing
from unittest.mock import Mock

import pytest
from aiohttp import web
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2 import GenerateRequest

from corral.domain.errors import InvalidRequest as Refusal
from corral.engines.cache_events import Stored
from corral.gateway.generating.prompts import PromptReader
from corral.jobs.dispatch import LocalDispatcher
from corral.routing.cache_mirror import CacheMirror
from corral.routing.monitor import Monitor
from corral.routing.prefixes import PrefixIndex, PromptBytes
from corral.routing.target import Target
from corral.telemetry.traces import Tracer
from corral.telemetry.trail import Trail
from corral_protos.worker_admin_pb2 import Record
from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.raw import RawTensor
from corral_worker.server import embeddings
from corral_worker.server.grammars import Grammars
from corral_worker.server.requests import parse_request
from tests.routing.ranks import Placer, make_rank
from tests.support.corral import ADMIN_KEY, MODEL, NO_PROBES, error
from tests.support.grpc_engine import GrpcEngine
from tests.support.pictures import about
from tests.support.ports import HeldPort
from tests.support.visitor import Visitor
from tests.telemetry.signals import TRACED

CENTURY = 100 * 365 * 86_400


def test_admin_requests(start_corral):
    corral = start_corral("--only", "api")  # which never contacts its workers
    worker = f"/workers/{corral.post_worker('127.0.0.1:1')['worker_id']}"
    for method, path, body, most, param in [
        ("POST", "/workers", lambda n: {"url": "http://127.0.0.1:2/".ljust(n, "a")}, 2000, "url"),
        ("POST", "/workers", lambda n: {"url": "127.0.0.1:3", "pool": "a" * n}, 512, "pool"),
        ("PATCH", worker, lambda n: {"labels": {"note": "a" * n}}, 4096, "labels[...]"),
        ("PATCH", worker, lambda n: {"labels": {"a" * n: "b"}}, 512, "labels"),
        ("POST", "/workers", lambda n: {"url": "127.0.0.1:4", "models": [{"id": "a" * n}]}, 512, "models[0].id"),
        ("PATCH", worker, lambda n: {"api_key": "a" * n}, 4096, "api_key"),
        ("PATCH", worker, lambda n: {"priority": n}, 1_000_000, "priority"),
        ("PATCH", worker, lambda n: {"cost": n}, 1_000_000, "cost"),
        ("PATCH", worker, lambda n: {"health": {"timeout_secs": n}}, 86_400, "health.timeout_secs"),
        ("PATCH", worker, lambda n: {"health": {"failure_threshold": n}}, 1000, "health.failure_threshold"),
        ("POST", f"{worker}/drain", lambda n: {"timeout_secs": n}, 7 * 86_400, "timeout_secs"),
        ("POST", f"{worker}/drain", lambda n: {"reason": "a" * n}, 4096, "reason"),
        ("POST", "/keys", lambda n: {"name": "a" * n, "role": "inference"}, 64, "name"),
        (
            "POST",
            "/keys",
            lambda n: {"name": "b", "role": "inference", "expires_in_secs": n},
            CENTURY,
            "expires_in_secs",
        ),
    ]:
        assert error(corral.request(method, path, body(most + 1)), 400)["param"] == param
        assert corral.request(method, path, body(most)).ok, param
    for path in ("/jobs", "/events"):
        assert [corral.request("GET", f"{path}?limit={n}").status_code for n in (1000, 1001)] == [200, 400]
    assert corral.job(corral.accept("POST", f"{worker}/drain"))["params"]["timeout_secs"] == 30 * 60
    for path, most in [("/ui/keys", 2 << 20), ("/ui/fleet", 15_000_000), ("/ui/playground/chat", 65 << 20)]:
        form = {"content-type": "application/x-www-form-urlencoded"}
        assert corral.request("POST", path, headers=form, data=b"a" * (most + 1)).status_code == 413, path


def test_a_url_is_measured_in_bytes_so_that_postgresql_can_index_it(start_corral, postgres):
    corral = start_corral("--only", "api", "--database-url", postgres.new_database())
    # Random, since an index entry is compressed.
    path = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9F00), k=1500)))
    refusal = error(corral.request("POST", "/workers", {"url": f"127.0.0.1:1/{path}"}), 400)
    assert "2000 bytes" in refusal["message"]
    corral.post_worker(f"127.0.0.1:1/{path[:662]}")


def test_a_policys_parameters(corral, http_engine):
    for _ in range(2):
        corral.add(http_engine().url)

    def configure(most):
        parameters = {"regular": {"prefix_hash_balance_abs_threshold": most}}
        return corral.request("PUT", f"/models/{MODEL}", {"policy": "prefix_hash", "parameters": parameters})

    assert configure(10**15).ok
    assert corral.chat().ok
    for too_much in (10**15 + 1, 10**400):
        response = configure(too_much)
        assert corral.chat().ok
        assert error(response, 400)["param"] == "parameters.regular.prefix_hash_balance_abs_threshold"
    endless = corral.request("PUT", "/fleet", data="models: {m: {parameters: {decode_weight: inf}}}")
    assert "decode_weight" in error(endless, 400)["message"]


async def test_jobs_that_run_at_once():
    dispatcher, started, gate, running = LocalDispatcher(slots=2), asyncio.Queue(), asyncio.Event(), set()

    async def run(job_id):
        running.add(job_id)
        started.put_nowait(len(running))
        await gate.wait()
        running.remove(job_id)

    for job_id in "abc":
        dispatcher.dispatch(job_id, 0)
    serving = asyncio.create_task(dispatcher.serve(run))
    assert [await started.get(), await started.get()] == [1, 2]
    gate.set()
    assert await started.get() <= 2
    serving.cancel()


def test_a_requests_id():
    assert Trail("a" * 128).id == "a" * 128
    assert len(Trail("a" * 129).id) == 32


def test_a_session_lasts_12_hours(guarded):
    before, visitor = time.time(), Visitor(guarded).sign_in(ADMIN_KEY)
    assert visitor.get("/ui/workers").status_code == 200
    with closing(sqlite3.connect(guarded.data_dir / "corral.db", timeout=30, isolation_level=None)) as database:
        ((expiry,),) = database.execute("SELECT expires_at FROM sessions")
        assert before - 1 <= expiry - 12 * 3600 <= time.time() + 1
        database.execute("UPDATE sessions SET expires_at = ?", [before - 1])
    assert visitor.get("/ui/workers").status_code == 401


def test_requests_to_a_grpc_worker(corral, grpc_engine):
    engine = grpc_engine()
    corral.add(engine.url)
    for fields, most, param in [
        (lambda n: {"stop": ["#"] * n}, 64, "stop"),
        (lambda n: {"stop": "#" * n}, 1024, "stop"),
        (lambda n: {"logprobs": True, "top_logprobs": n}, 20, "top_logprobs"),
    ]:
        assert error(corral.chat(**fields(most + 1)), 400)["param"] == param
        assert corral.chat(**fields(most)).ok, param
    for path, fields, words in [
        ("/v1/completions", {"prompt": ["a"] * 2049}, "up to 2048"),
        ("/v1/completions", {"prompt": ["a"] * 3, "n": 86}, "256 choices"),
        ("/v1/completions", {"prompt": "a" * 4_000_001}, "has 4000001 characters"),
        ("/v1/completions", {"prompt": "a", "user": "[" * 500_000}, "500000 brackets"),
        ("/v1/tokenize", {"prompt": ["a"] * 2049}, "2048"),
        ("/v1/tokenize", {"prompt": ["a" * 2_000_001] * 2}, "4000000 characters"),
    ]:
        assert words in error(corral.request("POST", path, {"model": MODEL, **fields}), 400)["message"]


def test_the_text_of_a_prompt_for_a_long_context():
    reader = PromptReader(Mock(context_length=200_000), Mock(**{"encode.return_value": [1]}))
    assert reader.encode("a" * 6_400_000, "prompt", add_special_tokens=False) == [1]
    with pytest.raises(Refusal, match="6400001 characters"):
        reader.encode("a" * 6_400_001, "prompt", add_special_tokens=False)


def test_copies_of_images(corral, tiny_vision_model):
    engine = GrpcEngine(tiny_vision_model)
    with closing(engine):
        engine.supports_vision = True
        corral.add(engine.start().url)
        refusal = error(corral.chat(messages=about("red", "green", "blue"), n=86), 400)
    assert (refusal["code"], engine.requests) == ("request_too_large", [])
    assert "256 copies" in refusal["message"]


def test_choices_of_a_request_that_is_split_over_http(corral, http_engine):
    for role in ("prefill", "decode"):
        corral.add(http_engine("sglang").url, worker_type=role)
    assert "4096 choices" in error(corral.chat(n=4097), 400)["message"]


def test_an_unstreamed_answer(start_corral, http_engine):
    async def too_large(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(257):
            await response.write(bytes(1 << 20))
        return response

    corral, engine = start_corral(*NO_PROBES), http_engine()
    corral.add(engine.url)
    engine.on_chat(too_large)
    assert f"larger than {256 << 20}" in error(corral.chat(), 502)["message"]


def test_ranks_of_a_worker():
    worker = Mock(**{"facts.dp_size": 1025, "spec.cost": 1.0, "spec.url": "http://worker"})
    assert len(Target(worker, Mock()).ranks) == 1024


def test_pinned_keys():
    placer = Placer("manual", assignment_mode="min_load")
    placer.leave_out(1, 2)
    for key in range(100_001):
        placer.place(key=str(key))
    placer.leave_out()
    placer.ranks[0].load.in_flight = 1
    assert placer.place(key="1") == 0
    assert placer.place(key="0") != 0


def test_what_the_prefix_index_keeps():
    index = PrefixIndex()
    index.configure(16, 1 << 26)
    assert PromptBytes(bytes(4 << 20)).keys(index.ends) == PromptBytes(bytes(5 << 20)).keys(index.ends)
    index.mirrored_blocks = 499_999
    CacheMirror(make_rank(0), index).apply(Stored(None, [(1, [7] * 16), (2, [8] * 16)]))
    assert index.mirrored_blocks == 500_000


def test_the_workers_grammars(tmp_path):
    with pytest.raises(InvalidRequest, match="500000 characters"):
        Grammars(tmp_path, None).compile("regex", "a" * 500_001)


def test_the_workers_alternatives():
    with pytest.raises(InvalidRequest, match="from 0 to 128"):
        parse_request(GenerateRequest(request_id="r", top_logprobs_num=129), Mock())


async def test_pixels_that_wait_for_the_tower():
    # Untouched, so it takes no memory.
    pixels = RawTensor("float32", (1, 1 << 27), memoryview(mmap.mmap(-1, 1 << 29)))
    queue = embeddings.Embeddings(Mock(), 0)
    waiting = [queue.submit(name, pixels, Record()) for name in (b"first", b"second")]
    with pytest.raises(QueueFull, match="2 images wait"):
        queue.submit(b"third", pixels, Record())
    for result in waiting:
        result.cancel()


def test_polls_of_load():
    assert Monitor(Mock(**{"snapshot.workers": range(3000)}), 10, 300)._pause() == 30


def test_a_tracestate(cleanup):
    collector = HeldPort()
    cleanup.callback(collector.close)
    tracer, worker = Tracer(collector.authority), Mock(**{"spec.url": "http://worker"})
    cleanup.callback(tracer.close)
    for length in (512, 513):
        state = f"a={'x' * 250},b={'x' * 250},c=".ljust(length, "x")
        leg = tracer.begin_request("/", "id", TRACED | {"tracestate": state}).begin_leg(worker, 1)
        assert ("tracestate" in leg.context) == (length == 512)
