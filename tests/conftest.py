from contextlib import ExitStack

import pytest

from corral.store.database import Database
from corral.store.sealing import Sealer
from corral.store.sqlite import open_sqlite
from tests.support.corral import Corral
from tests.support.grpc_engine import GrpcEngine
from tests.support.http_engine import HttpEngine


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_corral(tmp_path, cleanup):
    """Starts a control plane. All of a test's control planes share one data folder."""
    started = []

    def start(*arguments, **options):
        started.append(Corral(tmp_path / "data", *arguments, **options))
        cleanup.callback(started[-1].kill)
        return started[-1]

    yield start
    for process in started:
        assert "Traceback" not in process.output, process.output


@pytest.fixture
def corral(start_corral):
    return start_corral()


@pytest.fixture
def http_engine(cleanup):
    def make(*arguments, started=True, **options):
        engine = HttpEngine(*arguments, **options)
        cleanup.callback(engine.close)
        return engine.start() if started else engine

    return make


@pytest.fixture
def grpc_engine(cleanup, tiny_model):
    def make(*arguments, started=True, **options):
        engine = GrpcEngine(tiny_model, *arguments, **options)
        cleanup.callback(engine.close)
        return engine.start() if started else engine

    return make


@pytest.fixture(params=["http", "grpc"])
def any_engine(request, http_engine, grpc_engine):
    """Runs the test once for each protocol."""
    return http_engine if request.param == "http" else grpc_engine


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny_model import write_tiny_model  # loads torch, which most tests can do without

    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
async def database(tmp_path):
    opened = Database(open_sqlite(tmp_path / "corral.db"), Sealer("secret"))
    yield opened
    opened.close()
