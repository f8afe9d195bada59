"""Workers of the tiny vision model that this folder's tests share. Each test must leave them idle."""

import asyncio

import pytest

from tests.worker.images import GATED_TOWER
from tests.worker.process import WorkerProcess
from tests.worker.roles.group import Group, RoleClient

SENDER = ("--bootstrap-port", "0")
MOONCAKE = ("--transfer-backend", "mooncake")
SHORT_QUEUE = ("--max-running-requests", "2", "--max-waiting-requests", "2")
WORKERS = {
    "single": ("--grpc-max-message-mb", "1"),
    "encode": ("--role", "encode", *SENDER, *SHORT_QUEUE),
    "prefill": ("--role", "prefill", *SENDER),
    # 2,048 tokens in each.
    "decode": ("--role", "decode", "--cache-mb", "1", "--transfer-buffer-mb", "1"),
    "mooncake encode": ("--role", "encode", *SENDER, *MOONCAKE),
    "mooncake prefill": ("--role", "prefill", "--language-only", *SENDER, *MOONCAKE),
    "mooncake decode": ("--role", "decode", *MOONCAKE),
}


@pytest.fixture(scope="package")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="package")
def processes():
    started = {}
    yield started
    for process in started.values():
        process.close()


@pytest.fixture
async def shared(processes, vision, gate):
    """Gives workers by their names above, starting those that no test has needed yet."""
    workers = []

    async def get(*names):
        for name in set(names) - set(processes):
            if "mooncake" in name:
                pytest.importorskip("mooncake.engine", reason="Mooncake needs libibverbs1", exc_type=ImportError)
            prelude = GATED_TOWER.format(gate=str(gate))
            processes[name] = WorkerProcess("--model", str(vision), *WORKERS[name], prelude=prelude)
        workers.extend(RoleClient(processes[name]) for name in names)
        return await asyncio.gather(*(worker.ready() for worker in workers[-len(names) :]))

    yield get
    for worker in workers:
        await worker.until_idle()
        await worker.channel.close()
        assert "Traceback" not in worker.process.stderr, worker.process.stderr


@pytest.fixture
async def single(shared):
    return (await shared("single"))[0]


@pytest.fixture
async def group(shared):
    return Group(*await shared("prefill", "decode", "encode"))


@pytest.fixture(params=["", "mooncake "], ids=["grpc", "mooncake"])
async def any_group(shared, request):
    return Group(*await shared(*(request.param + role for role in ("prefill", "decode", "encode"))))


@pytest.fixture
async def own(launch, vision):
    """Starts a worker that the test may harm."""
    workers = []

    async def start(role, *arguments, model=vision, **options):
        ports = SENDER if role in ("encode", "prefill") else ()
        workers.append(RoleClient(launch.process("--model", model, "--role", role, *ports, *arguments, **options)))
        return await workers[-1].ready()

    yield start
    for worker in workers:
        await worker.channel.close()
