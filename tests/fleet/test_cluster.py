import signal
from contextlib import closing

import pytest

from tests.support.chaos import FAULTS, Chaos
from tests.support.cluster import Cluster
from tests.support.corral import content, error, steps
from tests.support.ports import HeldPort
from tests.support.processes import run_corral
from tests.support.waiting import wait_for


@pytest.fixture
def start_cluster(tmp_path, cleanup):
    return lambda *urls, **counts: cleanup.enter_context(closing(Cluster(tmp_path, *urls, **counts)))


def leases(api):
    return {int(router["address"].rpartition(":")[2]): router for router in api.get("/routers")["routers"]}


@pytest.mark.parametrize("wake_up", ["polling", "redis"])
def test_separate_parts_serve_and_drain_together(start_cluster, database_url, wake_up, request, grpc_engine):
    redis = request.getfixturevalue("redis") if wake_up == "redis" else None
    cluster, engine = start_cluster(database_url, redis and redis.url), grpc_engine(api_key="key")
    api, (runner,), (router,) = cluster.api, cluster.runners, cluster.routers
    api.finish(api.accept("PUT", "/fleet", {"models": {engine.model: {"aliases": ["default"]}}}))
    worker_id = api.add(engine.url, api_key="key")
    wait_for(router.model_names)
    assert content(router.chat("default")) == engine.answer
    assert error(api.chat(), 404)["code"] == "unknown_url"
    for process in (runner, router):
        assert process.request("GET", "/health").ok
        error(process.request("GET", "/workers"), 404)

    engine.gate.clear()
    stream = router.open_stream()
    drain = api.drain(worker_id)
    wait_for(lambda: "1 request in flight" in (steps(api.job(drain))["await_requests"]["waiting_for"] or ""))
    wait_for(lambda: leases(api)[router.port]["revision"] == api.get("/routers")["revision"])
    assert [(lease["live"], lease["in_flight"]) for lease in leases(api).values()] == [(True, 1)]
    engine.gate.set()
    assert stream.finish().text == engine.answer
    api.finish(drain)
    if redis:
        assert {"cmdstat_zadd", "cmdstat_publish"} <= redis.client.info("commandstats").keys()
    assert [process.terminate() for process in cluster.started] == [0, 0, 0]


def test_routers_leave_are_superseded_or_are_dismissed(start_cluster, postgres, http_engine):
    cluster, engine = start_cluster(postgres.new_database(), routers=3), http_engine()
    api, (stopped, restarted, frozen) = cluster.api, cluster.routers
    worker_id = api.add(engine.url)
    assert error(api.request("DELETE", f"/routers/{leases(api)[frozen.port]['id']}"), 409)["code"] == "router_is_live"
    assert stopped.terminate() == 0
    restarted.kill()
    successor = cluster.start("router", restarted.data_dir)
    assert leases(api).keys() == {successor.port, frozen.port}

    wait_for(frozen.model_names)
    engine.gate.clear()
    stream = frozen.open_stream()
    api.wait_worker(worker_id, load=1)
    frozen.signal(signal.SIGSTOP)
    assert api.finish(api.drain(worker_id), "failed")["error_code"] == "router_silent"
    wait_for(lambda: leases(api)[successor.port]["live"])
    (row,) = [row for row in api.cli("routers").stdout.splitlines() if "silent" in row]
    assert api.cli("routers", "dismiss", row.split()[0]).returncode == 0
    api.wait_worker(worker_id, status="drained")

    # It was not dead after all. It takes a new lease, and reports all that it has in flight.
    frozen.signal(signal.SIGCONT)
    wait_for(lambda: leases(api).get(frozen.port, {}).get("in_flight") == 1)
    stream.response.close()


def test_a_killed_runners_job_goes_on_at_another(start_cluster, postgres, http_engine):
    cluster, engine = start_cluster(postgres.new_database(), routers=0), http_engine()
    engine.gate.clear()
    engine.routes["/health"] = lambda request: engine.pass_gate()
    accepted = cluster.api.post_worker(engine.url, health={"timeout_secs": 200})
    wait_for(lambda: engine.probes)
    cluster.runners[0].kill()
    engine.routes.clear()
    cluster.start("jobs")
    assert steps(cluster.api.finish(accepted))["detect_connection"]["attempts"] == 2


def test_it_starts_and_works_without_its_redis(start_corral, http_engine, cleanup):
    nobody = cleanup.enter_context(closing(HeldPort()))
    corral = start_corral("--redis-url", f"redis://:hunter2@{nobody.authority}")
    corral.finish(corral.drain(corral.add(http_engine().url)))
    assert corral.output.count("Redis is unavailable") == 1
    assert "hunter2" not in corral.output


def test_bad_settings_are_one_line_with_no_password(tmp_path, cleanup):
    nobody = cleanup.enter_context(closing(HeldPort()))
    for flag, value, words in [
        ("--database-url", f"postgres://corral:hunter2@{nobody.authority}/corral", "Connection refused"),
        ("--database-url", "mysql://corral:hunter2@localhost/corral", "must look like postgresql://"),
        ("--redis-url", "hunter2@localhost:6379", "must look like redis://"),
        ("--only", "api,jbos", "--only"),
    ]:
        result = run_corral("serve", "--port", 0, "--data-dir", tmp_path, flag, value)
        assert result.returncode != 0 and words in result.stderr.splitlines()[-1]
        assert "hunter2" not in result.stderr and "Traceback" not in result.stderr


def test_chaos(tmp_path, tiny_model):
    counts = Chaos(tmp_path, tiny_model, seed=1).run(len(FAULTS))
    assert counts["faults"] == len(FAULTS)
    assert counts["requests"] and counts["jobs succeeded"] and counts["drains watched"]


def test_a_router_that_is_back_by_the_second_look_fails_no_drain(start_cluster, postgres, http_engine):
    cluster = start_cluster(postgres.new_database())
    api, (runner,), (router,) = cluster.api, cluster.runners, cluster.routers
    worker_id = api.add(http_engine().url)
    router.signal(signal.SIGSTOP)
    drain = api.drain(worker_id)
    wait_for(lambda: "one last look" in (steps(api.job(drain))["await_requests"]["waiting_for"] or ""))
    runner.kill()
    router.signal(signal.SIGCONT)
    api.wait_worker(worker_id, status="drained")
    cluster.start("jobs")
    api.finish(drain)
