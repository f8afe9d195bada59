import socket
import sys
from contextlib import AsyncExitStack

import click
import pytest

from corral.app.settings import Settings
from corral.app.wiring import _start_tracer
from corral.domain.errors import StartupError
from tests.support.processes import CORRAL, Process


def test_traces_need_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "corral.telemetry.traces", None)
    with pytest.raises(StartupError, match="needs Corral's `otel` extra"):
        _start_tracer(Settings(), AsyncExitStack())


def test_a_collectors_http_receiver_is_refused():
    with pytest.raises(click.BadParameter, match="OTLP gRPC receiver, with no path"):
        Settings(otlp_traces_endpoint="http://localhost:4318/v1/traces")


def test_a_worker_whose_metrics_port_is_taken_says_so(tmp_path, cleanup):
    port = cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    worker = Process([*CORRAL, "worker", "--model", tmp_path, "--port", 0, "--metrics-port", port])
    cleanup.callback(worker.kill)
    assert worker.wait() == 1
    assert worker.output == f"Error: cannot listen on 127.0.0.1:{port} for --metrics-port: Address already in use\n"
