"""Real worker processes, and a client for them."""

import asyncio
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerStub

from tests.support import forking

PATIENCE_SECS = 90  # only bounds a test that is failing
PROMPT = (10, 20, 30, 40, 50)


class WorkerProcess:
    def __init__(self, *arguments: str, env: dict[str, str] | None = None, prelude: str = "") -> None:
        """`prelude` is Python that runs in the process before the worker does, to plant a fault."""
        entry = ("-c", f"{prelude}\nimport corral_worker.__main__") if prelude else ("-m", "corral_worker")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CORRAL_")}
        self._stderr = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.popen = forking.start(
            [sys.executable, *entry, "--port", "0", "--threads", "1", "--exit-with-stdin", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
            env=inherited | (env or {}),
        )

    @cached_property
    def address(self) -> str:
        line = self.popen.stdout.readline()
        assert line.startswith("listening on grpc://"), self.stderr
        return line.removeprefix("listening on grpc://").removesuffix("\n")

    @property
    def stderr(self) -> str:
        self._stderr.seek(0)
        return self._stderr.read()

    async def exit_status(self) -> int:
        return await asyncio.to_thread(self.popen.wait, PATIENCE_SECS)

    async def error_line(self) -> str:
        assert await self.exit_status() == 1
        assert "Traceback" not in self.stderr, self.stderr
        last = self.stderr.splitlines()[-1]
        assert last.startswith("Error: ")
        return last

    def close(self) -> None:
        with self.popen, self._stderr:
            self.popen.kill()


class Client:
    def __init__(self, process: WorkerProcess) -> None:
        self.process = process
        self.channel = grpc.aio.insecure_channel(process.address)
        self.stub = TokenSpeedSchedulerStub(self.channel)

    async def health(self) -> pb.HealthCheckResponse:
        return await self.stub.HealthCheck(pb.HealthCheckRequest())

    async def standard_health(self) -> str:
        reply = await health_pb2_grpc.HealthStub(self.channel).Check(health_pb2.HealthCheckRequest())
        return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)

    async def load(self) -> pb.SchedulerLoad:
        return (await self.stub.GetLoads(pb.GetLoadsRequest())).loads[0]

    async def until_healthy(self, healthy: bool = True) -> None:
        await _until(self.standard_health, lambda status: (status == "SERVING") == healthy)

    async def until_load(self, running: int, waiting: int) -> None:
        await _until(self.load, lambda load: (load.num_running_reqs, load.num_waiting_reqs) == (running, waiting))

    async def complete(self, message: pb.GenerateRequest) -> pb.GenerateComplete:
        return (await read_all(self.stub.Generate(message)))[-1].complete

    def endless(self, request_id: str, stream: bool = True) -> grpc.aio.UnaryStreamCall:
        return self.stub.Generate(request(request_id=request_id, stream=stream, max_new_tokens=None))

    async def abort(self, request_id: str) -> bool:
        return (await self.stub.Abort(pb.AbortRequest(request_id=request_id))).success


class Launcher:
    """Ends what it started."""

    def __init__(self) -> None:
        self._processes: list[WorkerProcess] = []
        self._clients: list[Client] = []

    def process(self, *arguments: object, **options: Any) -> WorkerProcess:
        self._processes.append(WorkerProcess(*map(str, arguments), **options))
        return self._processes[-1]

    def client(self, *arguments: object, **options: Any) -> Client:
        self._clients.append(Client(self.process(*arguments, **options)))
        return self._clients[-1]

    async def healthy(self, *arguments: object, **options: Any) -> Client:
        client = self.client(*arguments, **options)
        await client.until_healthy()
        return client

    async def close(self) -> None:
        for client in self._clients:
            await client.channel.close()
        for process in self._processes:
            process.close()


def request(prompt: Sequence[int] = PROMPT, **fields: Any) -> pb.GenerateRequest:
    """Eight greedy tokens, unless `fields`, of the request or of its sampling, say otherwise."""
    fields = {
        "request_id": uuid.uuid4().hex,
        "temperature": 0,
        "max_new_tokens": 8,
        "ignore_eos": True,
    } | fields
    sampling = {name: fields.pop(name) for name in pb.SamplingParams.DESCRIPTOR.fields_by_name if name in fields}
    return pb.GenerateRequest(tokenized={"input_ids": prompt}, sampling_params=sampling, **fields)


async def read_all(call: grpc.aio.UnaryStreamCall) -> list[Any]:
    responses = []
    while (response := await call.read()) is not grpc.aio.EOF:
        responses.append(response)
    return responses


async def refusal(call: Awaitable[Any], code: grpc.StatusCode) -> str:
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    assert caught.value.code() == code, caught.value.details()
    return caught.value.details()


async def failed_peers(call: Awaitable[Any], text: str = "") -> list[str]:
    """The peers in an ABORTED call's trailer. Its message must have `text`, and for 0.1's routers the peers too."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    assert caught.value.code() == grpc.StatusCode.ABORTED, caught.value.details()
    trailer = dict(tuple(caught.value.trailing_metadata())).get("corral-failed-peer")
    peers = [] if trailer is None else trailer.split(",")
    assert all(part in caught.value.details() for part in (text, *peers)), caught.value.details()
    return peers


async def _until(ask: Callable[[], Awaitable[Any]], done: Callable[[Any], bool]) -> None:
    async with asyncio.timeout(PATIENCE_SECS):
        while not done(await ask()):
            await asyncio.sleep(0.02)  # between polls
