import asyncio
import signal

import grpc
import pytest
from grpc import StatusCode
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerStub

from corral_worker.server.lifecycle import FLUSH_SECS
from tests.worker.hub import MODEL, serve_hub
from tests.worker.process import PATIENCE_SECS, read_all, refusal, request

# A step that holds the request "stuck" never ends, one that holds "fatal" raises, and "huge" finds no memory.
FAULTY_RUNNER = """
import threading
from corral_worker.engine.runner import ModelRunner

start = ModelRunner.start

def faulty(self, plan):
    ids = {request.id for request in plan.sampled}
    if "fatal" in ids:
        raise RuntimeError("the device fell off the bus")
    if "huge" in ids:
        raise MemoryError
    if "stuck" in ids:
        threading.Event().wait()
    return start(self, plan)

ModelRunner.start = faulty
"""


async def test_sigterm_turns_health_off_and_lets_accepted_requests_finish(launch, roomy):
    client = await launch.healthy("--model", roomy, "--max-running-requests", 1, "--shutdown-grace-secs", 600)
    blocker = client.endless("blocker")
    await blocker.read()
    queued = client.stub.Generate(request(max_new_tokens=50, stream=True))
    await client.until_load(running=1, waiting=1)

    client.process.popen.terminate()
    await client.until_healthy(False)
    assert await client.standard_health() == "NOT_SERVING"
    assert await refusal(client.complete(request()), StatusCode.UNAVAILABLE) == "shutting down"
    assert await client.abort("blocker")
    await refusal(read_all(blocker), StatusCode.ABORTED)

    *chunks, last = await read_all(queued)
    assert sum(len(response.chunk.token_ids) for response in chunks) == last.complete.completion_tokens == 50
    assert await client.process.exit_status() == 0
    assert client.process.popen.stdout.read() == ""


async def test_sigterm_waits_for_a_reader_that_is_behind(launch, tiny):
    client = await launch.healthy("--model", tiny, "--shutdown-grace-secs", 600)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with grpc.aio.insecure_channel(client.process.address, small_window) as channel:
        message = request(n=8, max_new_tokens=200, return_logprob=True, top_logprobs_num=128)
        call = TokenSpeedSchedulerStub(channel).Generate(message)
        await call.initial_metadata()
        await client.until_load(running=0, waiting=0)
        client.process.popen.terminate()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.process.exit_status(), 3 * FLUSH_SECS)
        assert len(await read_all(call)) == 8
    assert await client.process.exit_status() == 0


async def test_a_stuck_step_blocks_neither_health_nor_the_end_of_the_grace(launch, tiny):
    client = await launch.healthy("--model", tiny, "--shutdown-grace-secs", 0.1, prelude=FAULTY_RUNNER)
    call = client.endless("stuck")
    await client.until_load(running=1, waiting=0)
    assert (await client.health()).healthy

    client.process.popen.terminate()
    assert "shut down before" in await refusal(read_all(call), StatusCode.UNAVAILABLE)
    assert await client.process.exit_status() == 0


async def test_a_second_signal_ends_it_at_once(launch, roomy):
    client = await launch.healthy("--model", roomy, "--shutdown-grace-secs", 600)
    call = client.endless("a")
    await call.read()
    client.process.popen.send_signal(signal.SIGINT)
    await client.until_healthy(False)
    client.process.popen.send_signal(signal.SIGINT)
    assert await client.process.exit_status() == 0
    await refusal(read_all(call), StatusCode.UNAVAILABLE)


async def test_a_dead_engine_fails_its_requests_and_exits_1(launch, roomy):
    client = await launch.healthy("--model", roomy, prelude=FAULTY_RUNNER)
    bystander = client.endless("bystander")
    await bystander.read()
    for call in (client.endless("fatal"), bystander):
        assert "fell off the bus" in await refusal(read_all(call), StatusCode.INTERNAL)
    assert await client.process.exit_status() == 1
    assert client.process.stderr.endswith("Error: the engine failed: RuntimeError: the device fell off the bus\n")


async def test_a_request_that_finds_no_memory_is_shed_and_the_worker_serves_on(launch, roomy):
    client = await launch.healthy("--model", roomy, prelude=FAULTY_RUNNER)
    expected = await client.complete(request())
    assert "out of memory" in await refusal(read_all(client.endless("huge")), StatusCode.RESOURCE_EXHAUSTED)
    assert await client.complete(request()) == expected


@pytest.mark.parametrize("how", ["stdin", "sigterm"])
async def test_it_can_be_ended_in_the_middle_of_loading(launch, tiny, tmp_path, how):
    with serve_hub(tiny, tmp_path) as hub:
        hub.open.clear()
        process = launch.process("--model", MODEL, env=hub.env)
        assert await asyncio.to_thread(hub.asked.wait, PATIENCE_SECS)
        if how == "stdin":
            process.popen.stdin.close()
        else:
            process.popen.terminate()
        assert await process.exit_status() == 0
        assert "Traceback" not in process.stderr
