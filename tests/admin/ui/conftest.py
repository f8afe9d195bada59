import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import Tab, chromium
from tests.support.corral import ADMIN_KEY, MODEL, NO_CHECKS, NO_PROBES
from tests.support.processes import WorkerProcess


# Not for the whole session: while Playwright runs, its event loop keeps async tests from starting theirs.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, chromium(playwright) as started:
        yield started


@pytest.fixture
def open_tab(browser):
    tabs = []

    def open_(corral, **options):
        tabs.append(Tab(browser, corral.url, **options))
        return tabs[-1]

    yield open_
    problems = [problem for tab in tabs for problem in tab.problems]
    for tab in tabs:
        tab.leave()
    assert problems == []


@pytest.fixture
def tab(guarded, open_tab):
    return open_tab(guarded).sign_in(ADMIN_KEY)


@pytest.fixture
def unprobed(start_corral):
    """A control plane that leaves a silent worker in service."""
    return start_corral(*NO_PROBES, *NO_CHECKS)


class RealWorker:
    """Corral's own worker. Its streams are held open by stopping its process."""

    def __init__(self, process):
        self.process, self.url = process, process.url

    def hold_streams(self, corral, count):
        streams = [corral.open_stream(max_tokens=1000, ignore_eos=True) for _ in range(count)]
        self.hold()
        return streams

    def hold(self):
        self.process.signal(signal.SIGSTOP)

    def release(self):
        self.process.signal(signal.SIGCONT)


@pytest.fixture(scope="package")
def worker_process(tiny_model):
    process = WorkerProcess(tiny_model, "--served-model-name", MODEL)
    yield process
    process.kill()


@pytest.fixture
def real_worker(worker_process):
    worker = RealWorker(worker_process)
    yield worker
    worker.release()
