"""A signal ends a process whose start-up is still waiting."""

import signal
import socket
import time

import pytest

from tests.support.processes import CORRAL, Process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_while_the_database_does_not_answer(number, tmp_path, cleanup):
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    silent.settimeout(120)
    url = f"postgresql://corral@127.0.0.1:{silent.getsockname()[1]}/corral?connect_timeout=100"
    options = ["--port", 0, "--data-dir", tmp_path, "--secret-key", "secret", "--database-url", url]
    process = Process([*CORRAL, "serve", *options])
    cleanup.callback(process.kill)
    cleanup.enter_context(silent.accept()[0])
    signalled = time.monotonic()
    process.signal(number)
    assert process.wait() == 0, process.output
    assert time.monotonic() - signalled < 20
    assert "Traceback" not in process.output
