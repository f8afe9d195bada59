"""PostgreSQL and Redis stop, fail over and are restored, under running processes."""

import signal
import subprocess
import time
from contextlib import closing

import psycopg
import pytest

from tests.support.corral import ADMIN_KEY, FAST_PROBES, bearer, content, error, routed_to, steps
from tests.support.processes import CORRAL, Process, run_corral
from tests.support.servers import Postgres
from tests.support.waiting import wait_for
from tests.telemetry.signals import scrape


@pytest.fixture
def start_on(start_corral):
    def start(url, *flags, **options):
        env = {"CORRAL_ADMIN_KEY": ADMIN_KEY, "CORRAL_SECRET_KEY": "shared"}
        corral = start_corral("--database-url", url, *FAST_PROBES, *flags, env=env, **options)
        corral.headers = bearer(ADMIN_KEY)
        return corral

    return start


@pytest.fixture
def start_postgres(cleanup):
    return lambda **options: cleanup.enter_context(closing(Postgres(**options)))


def timed(call, *arguments):
    started = time.monotonic()
    return call(*arguments), time.monotonic() - started


def await_database(corral):
    wait_for(lambda: corral.request("GET", "/workers").ok and scrape(corral)("corral_database_up"))


def test_a_stopped_database_delays_nothing_for_long_and_fails_no_job(
    start_on, postgres, redis, http_engine, in_background, cleanup, tmp_path
):
    url = postgres.new_database()
    corral = start_on(url, "--redis-url", redis.url)
    leaving = start_on(url, "--redis-url", redis.url, "--shutdown-grace-period-secs", 8)
    busy, dying, spare = http_engine(models=["busy"]), http_engine(), http_engine()
    busy_id, _, spare_id = (corral.add(engine.url) for engine in (busy, dying, spare))
    key = corral.make_key("app", "inference")["key"]
    busy.gate.clear()
    stream = corral.open_stream(model="busy")
    drain = corral.drain(busy_id, timeout_secs=10)
    wait_for(lambda: "1 request in flight" in (steps(corral.job(drain))["await_requests"]["waiting_for"] or ""))

    cleanup.callback(postgres.resume)
    postgres.pause()
    redis.pause()
    asked = [("GET", "/workers"), ("GET", "/models"), ("GET", "/ui/workers"), ("POST", f"/workers/{spare_id}/drain")]
    calls = [in_background(timed, corral.request, *call) for call in asked * 20]
    starting = in_background(run_corral, "serve", "--port", 0, "--data-dir", tmp_path / "new", "--database-url", url)
    in_background(leaving.request, "GET", "/workers")
    busy.gate.set()
    assert stream.finish().text == busy.answer
    dying.stop()
    assert {routed_to(corral.chat(headers=bearer(key))) for _ in range(4)} == {spare.url}
    error(corral.chat(headers=bearer("wrong")), 401)
    status, secs = timed(leaving.terminate)
    assert status == 0 and secs < 8
    for response, secs in (call.result() for call in calls):
        assert response.status_code == 503 and secs < 15
    assert corral.request("GET", "/health").ok
    assert scrape(corral)("corral_database_up") == 0
    (line,) = starting.result().stderr.splitlines()
    assert "Cannot open the database" in line
    corral.expect("Redis is unavailable")

    postgres.resume()
    redis.resume()
    await_database(corral)
    corral.finish(drain)  # though its deadline passed in the outage
    corral.wait_worker(spare_id, status="ready")
    assert corral.get(f"/events?kind=worker.not_ready&worker_id={spare_id}")["total"] == 0
    wait_for(lambda: corral.get("/routers")["total"] == 1)
    corral.expect("Database reads work again")
    corral.expect("Redis is available again")


def test_sigterm_ends_a_start_that_waits_for_a_migration(postgres, tmp_path, cleanup):
    url = postgres.new_database()
    with psycopg.connect(url) as migrating:
        migrating.execute(f"SELECT pg_advisory_xact_lock({int.from_bytes(b'corral')})")
        process = Process([*CORRAL, "serve", "--port", 0, "--data-dir", tmp_path, "--database-url", url])
        cleanup.callback(process.kill)
        wait_for(lambda: postgres.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert process.terminate() == 0


def test_a_failover_that_loses_commits_is_followed(start_on, start_postgres, http_engine):
    first, engine = start_postgres(), http_engine()
    second = start_postgres(standby_of=first)
    url = f"postgresql://corral:hunter2@127.0.0.1:{first.port},127.0.0.1:{second.port}/postgres"
    api = start_on(url, "--only", "api,jobs")
    worker_id = api.add(engine.url)
    kept = api.make_key("kept", "inference")
    ((position,),) = first.execute("SELECT pg_current_wal_lsn()")
    wait_for(lambda: second.execute(f"SELECT pg_last_wal_replay_lsn() >= '{position}'")[0][0])
    second.execute("ALTER SYSTEM SET primary_conninfo = ''", "SELECT pg_reload_conf()")
    wait_for(lambda: not second.execute("SELECT 1 FROM pg_stat_wal_receiver"))

    # The standby hears nothing of this router, its stream, the new key or the revocation.
    lost = api.make_key("lost", "inference")
    api.ok("DELETE", f"/keys/{kept['id']}")
    router = start_on(url, "--only", "router", folder="router")
    engine.gate.clear()
    stream = router.open_stream(headers=bearer(lost["key"]))
    router.signal(signal.SIGSTOP)
    first.execute("ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()")
    wait_for(lambda: api.request("GET", "/workers").status_code == 503)
    second.execute("SELECT pg_promote()")
    await_database(api)
    assert api.get("/routers")["total"] == 0
    api.make_key("new", "viewer")
    drain = api.drain(worker_id)
    wait_for(lambda: "time to join again" in (steps(api.job(drain))["await_requests"]["waiting_for"] or ""))

    router.signal(signal.SIGCONT)
    api.wait_worker(worker_id, status="draining", load=1)
    wait_for(lambda: router.request("GET", "/v1/models", headers=bearer(kept["key"])).ok)
    error(router.chat(headers=bearer(lost["key"])), 401)
    engine.gate.set()
    assert stream.finish().text == engine.answer
    api.finish(drain)
    assert "hunter2" not in api.output + router.output


def test_a_dump_is_restored_under_a_running_router(start_on, postgres, http_engine):
    url, kept, lost = postgres.new_database(), http_engine(models=["kept"]), http_engine(models=["lost"])
    corral = start_on(url)
    kept_id = corral.add(kept.url)
    dump = subprocess.run(
        [postgres.program("pg_dump"), "--clean", "--if-exists", url], check=True, capture_output=True
    ).stdout
    corral.finish(corral.drain(kept_id))
    corral.add(lost.url)
    key = corral.make_key("lost", "viewer")["key"]

    psql = [postgres.program("psql"), "--set", "ON_ERROR_STOP=1", url]
    # Dropping a table can deadlock with a reader, and the restore is then run again.
    wait_for(lambda: subprocess.run(psql, input=dump, capture_output=True).returncode == 0)
    wait_for(lambda: corral.model_names() == ["kept"])
    assert content(corral.chat("kept")) == kept.answer
    error(corral.request("GET", "/workers", headers=bearer(key)), 401)
    wait_for(lambda: corral.get("/events?kind=drains.held")["total"])
    kept.stop()
    corral.wait_worker(kept_id, status="not_ready")
