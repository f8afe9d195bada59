import sqlite3
from contextlib import closing

from tests.support.corral import FAST_PROBES, MODEL, content, error
from tests.support.waiting import wait_for

KEY = "engine-key-3f9a"


def test_nothing_is_forgotten_after_kill_9(start_corral, http_engine, grpc_engine):
    corral = start_corral()
    keyed, over_grpc = http_engine(api_key=KEY), grpc_engine("other")
    drained, late = http_engine(), http_engine(models=["late"], started=False)
    corral.add(keyed.url, api_key=KEY, labels={"zone": "b"})
    corral.add(over_grpc.url)
    corral.finish(corral.drain(corral.add(drained.url), reason="repair"))
    pending = corral.post_worker(late.url)
    corral.wait_worker(pending["worker_id"], last_error="cannot connect: connection refused")
    corral.ok("PUT", f"/models/{MODEL}", {"policy": "round_robin", "aliases": ["default"]})
    before = [corral.get(path) for path in ("/workers", "/models", "/events")]
    corral.kill()

    over_grpc.serves_tokenizer = False
    corral = start_corral()
    assert content(corral.chat("default", stream=False)) == keyed.answer
    assert content(corral.chat("other")) == over_grpc.answer
    for worker in before[0]["workers"][:2]:
        worker["requests_total"] = 1
    assert [corral.get(path) for path in ("/workers", "/models", "/events")] == before
    late.start()
    corral.finish(pending)
    assert corral.chat("late").ok


def test_request_counts_add_up_over_restarts(start_corral, http_engine):
    corral = start_corral()
    worker_id = corral.add(http_engine().url)
    for total in (1, 2):
        assert corral.chat().ok
        assert corral.terminate() == 0
        corral = start_corral()
        assert corral.worker(worker_id)["requests_total"] == total


def test_a_model_swapped_while_the_control_plane_was_down_is_noticed(start_corral, http_engine):
    corral, engine = start_corral(), http_engine()
    corral.add(engine.url)
    corral.kill()
    engine.models = ["successor"]
    corral = start_corral("--health-check-interval-secs", 0.1, "--model-info-interval-secs", 9999)
    wait_for(lambda: corral.model_names() == ["successor"])


def test_a_workers_key_is_never_shown_logged_or_stored_in_the_clear(corral, http_engine):
    worker_id = corral.add(http_engine(api_key=KEY).url, api_key=KEY)
    corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"api_key": KEY}))
    shown = [corral.request("GET", path).text for path in ("/workers", f"/workers/{worker_id}", "/jobs", "/events")]
    assert KEY not in "".join(shown) + corral.output
    assert not [path for path in corral.data_dir.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert (corral.data_dir / "secret.key").stat().st_mode & 0o077 == 0


def test_the_wrong_secret_key_is_explained_and_loses_nothing(start_corral, http_engine):
    corral = start_corral(env={"CORRAL_SECRET_KEY": "first"})
    worker_id = corral.add(http_engine(api_key=KEY).url, api_key=KEY)
    corral.kill()

    corral = start_corral(*FAST_PROBES, env={"CORRAL_SECRET_KEY": "second"})
    assert "CORRAL_SECRET_KEY" in corral.wait_worker(worker_id, status="not_ready")["last_error"]
    error(corral.chat(), 503)
    corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"priority": 1}))
    corral.kill()

    assert start_corral(env={"CORRAL_SECRET_KEY": "first"}).chat().ok


def test_requests_are_served_while_the_database_is_locked(corral, grpc_engine):
    engine = grpc_engine()
    worker_id = corral.add(engine.url)
    with corral.database_locked():
        assert content(corral.chat()) == engine.answer
        assert corral.request("GET", "/readiness").ok
        corral.expect("The database is unavailable")
        assert content(corral.chat()) == engine.answer
    corral.finish(corral.drain(worker_id))


def test_a_backup_of_a_running_control_plane_restores_whole(start_corral, http_engine, tmp_path):
    corral = start_corral()
    worker_id = corral.add(http_engine(api_key=KEY).url, api_key=KEY)
    database, backup = corral.data_dir / "corral.db", tmp_path / "backup.db"
    with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(backup)) as copy:
        source.backup(copy)
    corral.finish(corral.accept("DELETE", f"/workers/{worker_id}"))
    corral.terminate()
    backup.replace(database)

    corral = start_corral()
    assert corral.chat().ok
    corral.finish(corral.drain(worker_id))


def test_after_a_restore_under_it_the_prober_asks_engines_for_their_models_again(start_corral, http_engine):
    corral = start_corral("--health-check-interval-secs", 0.1, "--model-info-interval-secs", 9999)
    engine = http_engine()
    corral.add(engine.url)
    probes = len(engine.probes)
    wait_for(lambda: len(engine.probes) > probes + 3)
    with closing(sqlite3.connect(corral.data_dir / "corral.db")) as live, closing(sqlite3.connect("")) as backup:
        live.backup(backup)
        corral.make_key("lost", "viewer")
        engine.models = ["successor"]
        backup.backup(live)
    wait_for(lambda: corral.model_names() == ["successor"])
