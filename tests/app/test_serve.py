import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.corral import content
from tests.support.processes import run_corral
from tests.support.waiting import wait_for


def one_line(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("command", ["serve", "up"])
def test_a_port_in_use_is_one_line(tmp_path, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = one_line(run_corral(command, "--data-dir", tmp_path, env={"CORRAL_PORT": port}))
    assert f"Port {port} on 127.0.0.1 is already in use" in line


def test_a_bad_host_is_one_line(tmp_path):
    assert "not a host name" in one_line(run_corral("serve", "--host", "a..b", "--data-dir", tmp_path))


@pytest.mark.parametrize("inside", ["", "folder"])
def test_an_unwritable_data_folder_is_one_line(tmp_path, inside):
    # A file in the way, since permissions do not stop root.
    (tmp_path / "file").touch()
    folder = tmp_path / "file" / inside
    assert f"Cannot write to the data folder {folder}" in one_line(
        run_corral("serve", "--port", 0, "--data-dir", folder)
    )


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--policy", "best"),
        ("--admin-key", ""),
        ("--drain-timeout-secs", "nan"),
        ("--health-check-endpoint", "up"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, flag, value):
    result = run_corral("serve", "--port", 0, "--data-dir", tmp_path, flag, value)
    assert result.returncode == 2
    assert flag in result.stderr.splitlines()[-1]


def test_on_sigterm_open_requests_finish_and_it_exits_0(corral, any_engine):
    engine = any_engine()
    corral.add(engine.url)
    engine.gate.clear()
    stream, events = corral.open_stream(), corral.request("GET", "/events/stream", stream=True)
    with ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(corral.chat)
        wait_for(lambda: engine.running == 2)
        corral.signal(signal.SIGTERM)
        wait_for(lambda: refuses_connections(corral.port))
        assert corral.is_running
        engine.gate.set()
        assert (stream.finish().text, stream.finish_reasons) == (engine.answer, ["stop"])
        assert content(unstreamed.result()) == engine.answer
    assert corral.wait() == 0
    assert events.content


@pytest.mark.parametrize("by", ["the grace period", "a second signal"])
def test_a_stream_that_never_ends_is_cut_with_an_error(start_corral, any_engine, by):
    corral = start_corral("--shutdown-grace-period-secs", 1 if by == "the grace period" else 9999)
    engine = any_engine()
    corral.add(engine.url)
    engine.gate.clear()
    stream = corral.open_stream()
    corral.signal(signal.SIGTERM)
    corral.expect("Stopping once 1 open request")
    if by == "a second signal":
        corral.signal(signal.SIGINT)
    assert stream.finish().error["code"] == "shutting_down"
    assert corral.wait() == 0
    wait_for(lambda: engine.running == 0)


def test_serving_loads_no_torch():
    check = "import sys, corral.app.cli, corral.app.up; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_database_file_that_is_shared_without_its_folder_is_refused(corral, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "corral.db").hardlink_to(corral.data_dir / "corral.db")
    refused = run_corral("serve", "--only", "router", "--port", 0, "--data-dir", other)
    assert refused.returncode == 1 and "whole folder" in refused.stderr
    assert corral.get("/routers")["total"] == 1
