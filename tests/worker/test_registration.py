"""Real workers that register with a real control plane."""

import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import pytest
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerStub

from corral_worker.registration.addresses import control_plane_url, default_advertised_url
from corral_worker.registration.membership import OWN_REASON
from tests.support.corral import MODEL, content, routed_to
from tests.support.ports import HeldPort
from tests.support.processes import WorkerProcess, run_corral
from tests.support.traffic import traffic
from tests.support.waiting import wait_for
from tests.worker.process import request

KEY = "the-admin-key"
SHORT = {"temperature": 0, "max_tokens": 8}
ENDLESS = {"max_tokens": 400_000, "ignore_eos": True}


@pytest.fixture
def hold_port(cleanup):
    def hold():
        held = HeldPort()
        cleanup.callback(held.close)
        return held.port

    return hold


@pytest.fixture
def start_worker(roomy, cleanup):
    def start(server, *arguments):
        worker = WorkerProcess(roomy, "--served-model-name", MODEL, "--register", server, *arguments)
        cleanup.callback(worker.kill)
        return worker

    return start


def listed(corral, url, status="ready"):
    def matching():
        return next((w for w in corral.get("/workers")["workers"] if (w["url"], w["status"]) == (url, status)), None)

    return wait_for(matching, lambda: f"{url} to be {status} in {corral.get('/workers')}")


def refusal(worker):
    assert worker.wait() == 1
    assert "Traceback" not in worker.output
    (line,) = [line for line in worker.output.splitlines() if line.startswith("Error: ")]
    return line


def test_a_worker_leaves_under_traffic_and_comes_back_as_itself(start_corral, start_worker, hold_port):
    corral = start_corral("--admin-key", KEY, "--disable-retries", "--policy", "round_robin")
    corral.headers = {"Authorization": f"Bearer {KEY}"}
    arguments = (corral.url, "--admin-key", KEY, "--port", hold_port())
    leaving, staying = start_worker(*arguments), start_worker(corral.url, "--admin-key", KEY)
    worker_id = listed(corral, leaving.url)["id"]
    listed(corral, staying.url)

    # With retries off, one request sent to a stopping worker would fail this.
    client = SimpleNamespace(chat=lambda: corral.chat(**SHORT))
    with traffic(client, content(client.chat())) as more_requests:
        assert leaving.terminate() == 0
        info = corral.worker(worker_id)
        assert (info["status"], info["drain_reason"]) == ("drained", OWN_REASON)
        assert info["requests_total"] > 0
        more_requests()

    again = start_worker(*arguments, "--advertise-url", leaving.url.removeprefix("grpc://"))  # another spelling
    corral.wait_worker(worker_id, status="ready")
    wait_for(lambda: (answer := corral.chat(**SHORT)).ok and routed_to(answer) == again.url, "an answer from it")
    assert corral.get("/workers")["total"] == 2
    assert KEY not in leaving.output + again.output


def test_a_signalled_worker_serves_on_until_it_is_drained(corral, start_worker):
    worker = start_worker(corral.url, "--shutdown-grace-secs", 600)
    worker_id = listed(corral, worker.url)["id"]
    stream = corral.open_stream(**ENDLESS)

    worker.signal(signal.SIGTERM)
    worker.expect("serving until the control plane has drained")
    assert corral.worker(worker_id)["status"] == "draining"
    # As from a router that has not heard of the drain yet.
    with grpc.insecure_channel(worker.url.removeprefix("grpc://")) as channel:
        (reply,) = TokenSpeedSchedulerStub(channel).Generate(request())
    assert reply.complete.completion_tokens == 8

    stream.response.close()
    assert worker.wait() == 0
    assert corral.worker(worker_id)["status"] == "drained"


def test_the_grace_bounds_the_wait_for_a_drain(corral, start_worker):
    worker = start_worker(corral.url, "--shutdown-grace-secs", 0)
    worker_id = listed(corral, worker.url)["id"]
    stream = corral.open_stream(**ENDLESS)
    assert worker.terminate() == 0
    assert "the grace is over" in worker.output
    assert stream.finish().error
    corral.wait_worker(worker_id, status="drained", drain_reason=OWN_REASON)


def test_a_restart_resumes_a_failed_worker_but_not_one_that_an_operator_drained(corral, start_worker, hold_port):
    port = hold_port()
    accepted = corral.post_worker(f"grpc://127.0.0.1:{port}")
    worker_id = accepted["worker_id"]
    corral.accept("POST", f"/jobs/{accepted['job_id']}/cancel")
    corral.wait_worker(worker_id, status="failed")
    worker = start_worker(corral.url, "--port", port)
    worker.expect("now resumed")
    assert corral.worker(worker_id)["status"] in ("pending", "ready")

    corral.finish(corral.drain(worker_id, reason="new fan"))
    assert worker.terminate() == 0
    assert corral.worker(worker_id)["drain_reason"] == "new fan"
    start_worker(corral.url, "--port", port).expect("an operator drained")
    info = corral.worker(worker_id)
    assert (info["status"], info["drain_reason"]) == ("drained", "new fan")


def test_a_restart_under_another_role_replaces_that_and_keeps_what_the_operator_set(corral, start_worker, hold_port):
    port, bootstrap_port = hold_port(), hold_port()
    settings = {"pool": "blue", "labels": {"zone": "b"}, "priority": 7}
    worker_id = corral.post_worker(f"grpc://127.0.0.1:{port}", **settings)["worker_id"]
    worker = start_worker(corral.url, "--port", port, "--role", "prefill", "--bootstrap-port", bootstrap_port)
    corral.wait_worker(worker_id, status="ready", worker_type="prefill", bootstrap_port=bootstrap_port, **settings)
    assert worker.terminate() == 0
    start_worker(corral.url, "--port", port, "--role", "decode")
    corral.wait_worker(worker_id, status="ready", worker_type="decode", bootstrap_port=None, **settings)


def test_a_worker_waits_for_a_late_control_plane_and_stops_without_one(start_corral, start_worker, hold_port):
    port = hold_port()
    worker = start_worker(f"127.0.0.1:{port}")
    worker.expect("will keep trying")
    corral = start_corral("--port", port)
    listed(corral, worker.url)
    assert routed_to(corral.chat(**SHORT)) == worker.url

    corral.kill()
    assert worker.terminate() == 0
    assert "stopping without a confirmed drain" in worker.output
    assert "Traceback" not in worker.output


def test_server_errors_are_retried_and_another_kind_of_server_is_refused(start_worker):
    statuses = [503, 500, 200]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(statuses.pop(0))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert "answered 200, and not as Corral" in refusal(start_worker(f"127.0.0.1:{server.server_port}"))
        finally:
            server.shutdown()


def test_a_refusal_ends_the_worker_with_one_line(start_corral, start_worker):
    corral = start_corral("--admin-key", KEY)
    wrong = start_worker(corral.url, "--admin-key", "not-the-key")
    assert "the admin key is wrong" in refusal(wrong)
    assert "not-the-key" not in wrong.output
    assert "needs its admin key" in refusal(start_worker(corral.url))
    bad_url = start_worker(corral.url, "--admin-key", KEY, "--advertise-url", "ftp://127.0.0.1:1")
    assert "'ftp' is not supported" in refusal(bad_url)


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({"CORRAL_ADVERTISE_URL": "grpc://127.0.0.1:1"}, "needs --register"),
        ({"CORRAL_ROLE": "decode", "CORRAL_BOOTSTRAP_PORT": 0}, "needs --role encode or prefill"),
        ({"CORRAL_ROLE": "encode", "CORRAL_LANGUAGE_ONLY": 1}, "needs --role prefill or decode"),
        ({"CORRAL_REGISTER": "http://me:hunter2@127.0.0.1:1"}, "no credentials"),
        ({"CORRAL_ADMIN_KEY": "hunter2\nmore"}, "control character"),
    ],
)
def test_bad_settings_are_refused_without_showing_secrets(env, complaint):
    result = run_corral("worker", "--model", "/nowhere", "--port", 0, env=env)
    assert result.returncode == 2
    assert complaint in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize("given", ["", "grpc://api:1", "http://", "api:port", "api:0", "http://[::1", "a b", "a..b"])
def test_only_an_http_url_names_a_control_plane(given):
    with pytest.raises(ValueError, match="HTTP URL"):
        control_plane_url(given)


def test_urls_are_completed():
    assert control_plane_url(" api:30000/ ") == "http://api:30000"
    assert control_plane_url("HTTPS://example.test/corral/") == "https://example.test/corral"
    for bound in ("10.0.0.7:9", "[::1]:9", "gpu1:9"):
        assert default_advertised_url(bound) == f"grpc://{bound}"
    for bound in ("0.0.0.0:9", "[::]:9"):
        assert default_advertised_url(bound) == f"grpc://{socket.gethostname()}:9"
