"""A hung engine costs no request, and a busy one is left alone."""

import asyncio
import signal

from tests.checks.test_quarantine import more_checks
from tests.support.corral import MODEL, content, error, routed_to
from tests.support.http_engine import ANSWER, DONE, answering, begin_stream, chunk
from tests.support.processes import WorkerProcess
from tests.support.waiting import wait_for

ROLE = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
CREATED = b'event: response.created\ndata: {"type": "response.created", "response": {}}\n\n'

#: After one, a stream could no longer name its worker.
NO_KEEP_ALIVES = ("--sse-keepalive-secs", 0)


def freeze(engine):
    """As vLLM is when its EngineCore is stopped: healthy, with a stream's head sent at once, and no token."""

    async def hang(request):
        response = await begin_stream(request)
        await response.write(CREATED if request.path == "/v1/responses" else ROLE)
        while not engine.gate.is_set():
            await response.write(b": ping\n\n")
            await asyncio.sleep(1)  # its server's pace
        return response

    engine.passes_checks = False
    engine.gate.clear()
    engine.routes |= dict.fromkeys(("/v1/chat/completions", "/v1/responses"), hang)


def mend(engine):
    engine.routes.clear()
    engine.gate.set()


def test_with_default_settings_requests_move_off_a_hung_engine(start_corral, http_engine, grpc_engine, in_background):
    corral = start_corral(*NO_KEEP_ALIVES)
    hung, sound, hung_grpc, sound_grpc = http_engine(), http_engine(), grpc_engine("other"), grpc_engine("other")
    alone = http_engine(models=["alone"])
    ids = [corral.add(engine.url, priority=99) for engine in (hung, hung_grpc, alone)]
    corral.add(sound.url)
    corral.add(sound_grpc.url)
    freeze(hung)
    freeze(alone)
    hung_grpc.passes_checks, hung_grpc.gate_after = False, 0
    hung_grpc.gate.clear()

    streamed, whole = in_background(corral.open_stream), in_background(corral.chat)
    over_grpc, stuck = in_background(corral.chat, "other"), in_background(corral.chat, "alone")
    stream = streamed.result().finish()
    assert (stream.worker_url, stream.text, stream.error) == (sound.url, ANSWER, None)
    assert (routed_to(whole.result()), routed_to(over_grpc.result())) == (sound.url, sound_grpc.url)
    assert stuck.result().status_code == 503
    assert [corral.worker(worker_id)["quarantine"]["code"] for worker_id in ids] == ["timeout"] * 3
    # The only worker is known to be down, so a request is not sent there to wait.
    assert error(corral.chat("alone"), 503)
    assert len(alone.requests) == 1
    mend(alone)
    corral.wait_worker(ids[2], status="ready")
    assert content(corral.chat("alone")) == ANSWER


def test_neither_a_long_request_nor_a_long_check_hides_a_hung_vllm(start_corral, http_engine, in_background):
    corral = start_corral("--disable-health-check", *NO_KEEP_ALIVES)
    hung, sound = http_engine("vllm"), http_engine("vllm")
    hung.routes["/metrics"] = answering(200, "vllm:generation_tokens_total 7\n")
    corral.add(hung.url, priority=99)
    corral.add(sound.url)
    freeze(hung)
    corral.ok("PUT", f"/models/{MODEL}", {"checks": [{"name": "patient", "timeout_secs": 3600}]})
    whole = in_background(corral.chat, messages=[{"role": "user", "content": "word " * 100_000}], max_tokens=100_000)
    wait_for(lambda: hung.requests)
    responses = corral.request("POST", "/v1/responses", {"model": MODEL, "input": "Hi", "stream": True})
    assert routed_to(responses) == routed_to(whole.result()) == sound.url


def test_an_answer_that_was_taken_for_a_hang_is_given_time_by_the_next_worker(corral, http_engine, in_background):
    """They run one request at a time and report nothing, so at first a long answer cannot be told from a hang."""
    first, second = engines = [http_engine(), http_engine()]
    ids = [corral.add(first.url, priority=99), corral.add(second.url)]
    for engine in engines:
        engine.passes_checks = False
    first.gate.clear()
    slot = asyncio.Lock()

    async def one_at_a_time(request):
        async with slot:
            await asyncio.sleep(0 if "x-corral-check" in request.headers else 48)  # past the 40 s of a hang
            return await second.complete(request)

    second.on_chat(one_at_a_time)
    answer = in_background(corral.chat)
    wait_for(lambda: second.requests, timeout=120)
    first.gate.set()
    corral.wait_worker(ids[0], status="ready")
    assert routed_to(answer.result()) == second.url
    assert [event["worker_id"] for event in corral.events("worker.quarantined")] == ids[:1]


def test_first_token_timeout_is_a_hard_bound(start_corral, http_engine):
    corral = start_corral("--first-token-timeout-secs", 1, "--disable-builtin-check")
    hung, sound = http_engine(), http_engine()
    corral.add(hung.url, priority=99)
    sound_id = corral.add(sound.url)
    freeze(hung)
    assert corral.open_stream().finish().worker_url == routed_to(corral.chat()) == sound.url
    corral.finish(corral.drain(sound_id))
    assert error(corral.chat(stream=True), 504)["code"] == "first_token_timeout"


def test_a_long_unstreamed_answer_on_a_sound_worker_is_not_cut(corral, http_engine, in_background):
    slow, other = http_engine(), http_engine()
    slow_id = corral.add(slow.url, priority=99)
    corral.add(other.url)
    corral.ok("PUT", f"/models/{MODEL}", {"first_token_timeout_secs": 0.5})
    slow.gate.clear()
    answer = in_background(corral.chat)
    more_checks(slow, 1)  # the silence has made it suspect
    wait_for(lambda: 'outcome="passed"} 3' in corral.request("GET", "/metrics").text)
    slow.gate.set()
    assert (routed_to(answer.result()), other.requests) == (slow.url, [])
    assert corral.worker(slow_id)["status"] == "ready"


def test_a_check_that_queues_behind_real_work_blames_nobody(corral, http_engine, in_background):
    busy, idle = http_engine(), http_engine()
    busy_id = corral.add(busy.url, priority=99)
    corral.add(idle.url)
    tokens = []

    async def one_at_a_time(request):
        if "x-corral-check" in request.headers:
            await busy.pass_gate()
            return await busy.complete(request)
        response = await begin_stream(request)
        while not busy.gate.is_set():
            await response.write(chunk("word"))
            tokens.append(True)
            await asyncio.sleep(0.1)  # the engine's pace
        await response.write(chunk(finish_reason="stop") + DONE)
        return response

    busy.passes_checks = False
    busy.gate.clear()
    busy.on_chat(one_at_a_time)
    stream = corral.open_stream()
    # The check's timeout is shorter than the time between a router's reports.
    wait_for(lambda: corral.get("/queues")["queues"])
    check = {"name": "quick", "timeout_secs": 0.5, "every_secs": 0.5}
    corral.ok("PUT", f"/models/{MODEL}", {"checks": [check], "first_token_timeout_secs": 1})
    more_checks(busy, 1)
    goal = len(tokens) + 90  # well past every timeout
    wait_for(lambda: len(tokens) > goal)
    assert len(busy.checks) == 2  # no second one piles up behind the first
    busy.gate.set()
    assert stream.finish().error is None
    more_checks(busy, 1)
    assert (corral.worker(busy_id)["failing_check"], corral.events("worker.quarantined")) == (None, [])


def test_a_frozen_real_worker_loses_no_request(corral, tiny_model, cleanup):
    frozen, sound = (WorkerProcess(tiny_model, "--served-model-name", MODEL, "--cache-mb", 16) for _ in range(2))
    for worker in (frozen, sound):
        cleanup.callback(worker.kill)
    frozen_id = corral.add(frozen.url, priority=99)
    corral.add(sound.url)
    assert routed_to(corral.chat(max_tokens=2)) == frozen.url
    frozen.signal(signal.SIGSTOP)
    assert routed_to(corral.chat(max_tokens=2)) == sound.url
    frozen.signal(signal.SIGCONT)
    corral.wait_worker(frozen_id, status="ready")
