import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.corral import MODEL, content, error, routed_to, steps
from tests.support.traffic import traffic
from tests.support.waiting import wait_for


def hold_stream(corral, engine):
    """Register the engine, and leave a stream open on it until its gate is set."""
    worker_id = corral.add(engine.url)
    engine.gate.clear()
    return worker_id, corral.open_stream()


def wait_until_it_counts_the_stream(corral, accepted):
    wait_for(lambda: "1 request in flight" in (steps(corral.job(accepted))["await_requests"]["waiting_for"] or ""))


def test_removal_waits_for_the_stream_and_sends_nothing_new(corral, any_engine):
    leaving, staying = any_engine(), any_engine()
    worker_id, stream = hold_stream(corral, leaving)
    corral.add(staying.url)
    removal = corral.accept("DELETE", f"/workers/{worker_id}")
    assert removal["warning"] is None
    assert {routed_to(corral.chat()) for _ in range(6)} == {staying.url}
    wait_until_it_counts_the_stream(corral, removal)
    corral.wait_worker(worker_id, status="draining", load=1, requests_total=1)

    leaving.gate.set()
    assert (stream.finish().text, stream.finish_reasons) == (leaving.answer, ["stop"])
    corral.finish(removal)
    assert error(corral.request("GET", f"/workers/{worker_id}"), 404)["code"] == "worker_not_found"


@pytest.mark.parametrize("how", ["resume", "post"])
def test_a_worker_put_back_before_its_removal_ends_stays(corral, http_engine, how):
    engine = http_engine()
    worker_id, stream = hold_stream(corral, engine)
    removal = corral.accept("DELETE", f"/workers/{worker_id}")
    back = corral.post_worker(engine.url) if how == "post" else corral.accept("POST", f"/workers/{worker_id}/resume")
    corral.finish(back)
    engine.gate.set()
    assert stream.finish().text == engine.answer
    corral.finish(removal, "cancelled")
    assert error(corral.request("POST", f"/jobs/{removal['job_id']}/retry"), 409)["code"] == "job_superseded"
    assert corral.chat().ok
    corral.wait_worker(worker_id, status="ready", load=0)


def test_a_passed_deadline_fails_the_job_and_the_proof_still_counts(corral, http_engine):
    engine = http_engine()
    worker_id, stream = hold_stream(corral, engine)
    job = corral.finish(corral.drain(worker_id, timeout_secs=0, reason="new driver"), "failed")
    assert job["error_code"] == "drain_deadline_passed"
    worker = corral.worker(worker_id)
    assert (worker["status"], worker["drain_reason"]) == ("draining", "new driver")
    assert "deadline" in worker["last_error"]
    engine.gate.set()
    assert stream.finish().text == engine.answer
    corral.wait_worker(worker_id, status="drained", last_error=None)


def test_an_idle_worker_meets_any_deadline(corral, http_engine):
    corral.finish(corral.drain(corral.add(http_engine().url), timeout_secs=0))


@pytest.mark.parametrize("timeout", [{}, {"timeout_secs": 0.2}])
def test_force_cuts_the_stream_with_an_error_and_stops_the_engine(corral, any_engine, timeout):
    engine = any_engine()
    worker_id, stream = hold_stream(corral, engine)
    corral.finish(corral.drain(worker_id, force=True, **timeout))
    assert (stream.finish().error["code"], stream.finish_reasons) == ("worker_drained", [])
    wait_for(lambda: engine.running == 0)
    corral.wait_worker(worker_id, status="drained", load=0, circuit="closed")


def test_force_spares_a_stream_that_ends_before_the_deadline(corral, http_engine):
    engine = http_engine()
    worker_id, stream = hold_stream(corral, engine)
    drain = corral.drain(worker_id, force=True, timeout_secs=600)
    wait_until_it_counts_the_stream(corral, drain)
    engine.gate.set()
    assert (stream.finish().text, stream.error) == (engine.answer, None)
    assert steps(corral.finish(drain))["cut_requests"]["output"] == {"cut": False}


def test_force_moves_a_request_that_has_no_answer_yet(corral, any_engine):
    stuck, other = any_engine(), any_engine()
    worker_id = corral.add(stuck.url)
    stuck.gate.clear()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(corral.chat)
        wait_for(lambda: stuck.running)
        corral.add(other.url)
        corral.finish(corral.drain(worker_id, force=True))
        assert content(waiting.result()) == other.answer


def test_a_repeated_drain_is_one_job_and_a_forced_one_hurries_a_removal(corral, http_engine):
    worker_id, stream = hold_stream(corral, http_engine())
    assert corral.drain(worker_id)["job_id"] == corral.drain(worker_id)["job_id"]
    corral.accept("DELETE", f"/workers/{worker_id}")
    assert corral.finish(corral.drain(worker_id, force=True))["workflow"] == "remove"
    assert stream.finish().error
    assert corral.get("/workers")["total"] == 0


def test_the_last_worker_may_go_with_a_warning_and_come_back_with_another_model(corral, http_engine):
    engine = http_engine()
    worker_id = corral.add(engine.url)
    drain = corral.drain(worker_id)
    assert f"last ready regular worker of {MODEL}" in drain["warning"]
    corral.finish(drain)
    refused = corral.chat()
    assert "1 drained" in error(refused, 503)["message"]
    assert refused.headers["retry-after"] == "1"

    engine.stop()
    resumed = corral.accept("POST", f"/workers/{worker_id}/resume")
    assert corral.worker(worker_id)["status"] == "pending"
    engine.models = ["upgraded"]
    engine.start()
    corral.finish(resumed)
    assert corral.model_names() == ["upgraded"]


def test_under_traffic_no_request_fails_or_reaches_a_drained_worker(corral, http_engine):
    engines = [http_engine(), http_engine()]
    ids = [corral.add(engine.url) for engine in engines]
    with traffic(corral, engines[0].answer) as more_requests:
        for engine, worker_id in zip(engines * 3, ids * 3, strict=True):
            corral.finish(corral.drain(worker_id))
            received = len(engine.requests)
            more_requests()
            assert (len(engine.requests), engine.running) == (received, 0)
            corral.finish(corral.accept("POST", f"/workers/{worker_id}/resume"))


def test_a_drain_waits_for_another_router_which_then_stops_too(start_corral, http_engine):
    first, second, engine = start_corral(), start_corral(), http_engine()
    worker_id, stream = hold_stream(second, engine)
    first.wait_worker(worker_id, load=1, requests_total=1)
    removal = first.accept("DELETE", f"/workers/{worker_id}")
    wait_until_it_counts_the_stream(first, removal)
    engine.gate.set()
    assert stream.finish().text == engine.answer
    first.finish(removal)
    wait_for(lambda: second.chat().status_code == 404)
    assert len(engine.requests) == 1


def test_a_silent_router_fails_the_job_until_it_speaks_again(start_corral, http_engine):
    first, second = start_corral(), start_corral()
    worker_id = first.add(http_engine().url)
    with first.database_locked():  # so that the other is not stopped while it holds the lock
        second.signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(second.pid).status() == psutil.STATUS_STOPPED)
    job = first.finish(first.drain(worker_id), "failed")
    assert job["error_code"] == "router_silent" and f"127.0.0.1:{second.port}" in job["error"]
    assert first.worker(worker_id)["status"] == "draining"
    second.signal(signal.SIGCONT)
    first.wait_worker(worker_id, status="drained")


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_router_that_has_ended_blocks_no_drain(start_corral, http_engine, ending):
    first, second = start_corral(), start_corral()
    worker_id = second.add(http_engine().url)
    getattr(second, ending)()
    first.finish(first.drain(worker_id))
