from contextlib import ExitStack, closing

import pytest

from tests.edge.pki import Authority
from tests.support.corral import Corral
from tests.support.http_engine import HttpEngine


@pytest.fixture(scope="module")
def shared():
    """Cleans up at the module's end."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def start_shared(shared, tmp_path_factory):
    started = []

    def start(*arguments, **options):
        started.append(Corral(tmp_path_factory.mktemp("data"), *arguments, **options))
        shared.callback(started[-1].kill)
        return started[-1]

    yield start
    for process in started:
        assert "Traceback" not in process.output, process.output


@pytest.fixture(scope="module")
def shared_engine(shared):
    return shared.enter_context(closing(HttpEngine())).start()


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    shared_engine.gate.set()
    shared_engine.routes.clear()


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    """The test's own HTTP clients trust it. Corral does not, unless its flags say so."""
    authority = Authority(tmp_path_factory.mktemp("pki"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REQUESTS_CA_BUNDLE", str(authority.path))
        yield authority
