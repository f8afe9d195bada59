"""Whatever happens to a data folder, a router leaves the list only once it has stopped."""

import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.support.corral import steps
from tests.support.processes import CORRAL, run_corral
from tests.support.waiting import wait_for

# Its own pid namespace, as in a container.
CONTAINER = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.fixture
def in_container():
    if not shutil.which("unshare") or subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a pid namespace")
    return [*CONTAINER, *CORRAL]


def kill_container(corral):
    (inside,) = psutil.Process(corral.pid).children()
    inside.kill()
    corral.wait()


def ports(api):
    return {int(router["address"].rpartition(":")[2]) for router in api.get("/routers")["routers"]}


def locks(corral):
    return list((corral.data_dir / "processes").glob("*.lock"))


def await_a_check(corral):
    """Each check deletes lock files that belong to no listed process. The second began after this call."""
    for _ in range(2):
        (stray := corral.data_dir / "processes/stray.lock").touch()
        wait_for(lambda stray=stray: not stray.exists())


@pytest.mark.parametrize("case", ["its own folder", "deleted locks", "restored in place"])
def test_a_live_router_is_not_excused(start_corral, http_engine, tmp_path, case):
    api, engine = start_corral(), http_engine()
    flags = ("--only", "router", "--database-url", f"sqlite:///{api.data_dir}/corral.db")
    router = start_corral(*flags, folder="other" if case == "its own folder" else "data")
    worker_id = api.add(engine.url)
    wait_for(router.model_names)
    engine.gate.clear()
    stream = router.open_stream()
    api.wait_worker(worker_id, load=1)
    with api.database_locked():  # so that it does not stop while it has the lock
        router.signal(signal.SIGSTOP)
    if case == "restored in place":
        shutil.copytree(api.data_dir / "processes", tmp_path / "copy")
        for path in (tmp_path / "copy").iterdir():
            path.replace(api.data_dir / "processes" / path.name)
    elif case == "deleted locks":
        for path in locks(api):
            path.unlink()
    drain = api.drain(worker_id)
    await_a_check(api)
    assert ports(api) == {api.port, router.port}
    router.signal(signal.SIGCONT)
    wait_for(lambda: "1 request in flight" in (steps(api.job(drain))["await_requests"]["waiting_for"] or ""))
    wait_for(lambda: len(locks(router)) == (1 if case == "its own folder" else 2))
    engine.gate.set()
    assert stream.finish().text == engine.answer
    api.wait_worker(worker_id, status="drained")


def test_a_crash_is_cleared_by_its_pid_when_the_locks_are_gone(start_corral, database_url):
    crashed = start_corral("--database-url", database_url)
    crashed.kill()
    shutil.rmtree(crashed.data_dir / "processes")
    corral = start_corral("--database-url", database_url)
    assert ports(corral) == {corral.port}
    assert corral.get("/events?kind=drains.held")["total"] == 0


def test_a_restarted_container_clears_its_crash_and_a_cloned_one_does_not(start_corral, postgres, in_container):
    flags = ("--database-url", postgres.new_database())
    first = start_corral(*flags, program=in_container)
    shutil.copytree(first.data_dir, first.data_dir.with_name("clone"))
    clone = start_corral(*flags, folder="clone", program=in_container)
    assert ports(clone) == {first.port, clone.port}
    kill_container(first)
    restarted = start_corral(*flags)
    assert ports(clone) == {restarted.port, clone.port}


def test_a_sqlite_backup_from_elsewhere_lists_no_router_of_its_time(start_corral, tmp_path):
    corral = start_corral()
    (tmp_path / "new").mkdir()
    source, copy = (sqlite3.connect(folder / "corral.db") for folder in (corral.data_dir, tmp_path / "new"))
    with closing(source), closing(copy), copy:
        source.backup(copy)
        copy.execute("DELETE FROM processes")  # as in one of an earlier version
    corral.terminate()
    restored = start_corral(folder="new")
    assert ports(restored) == {restored.port}


@pytest.mark.parametrize("lost", ["corral.db*", "corral.db-wal", "the folder", "the folder, by a move"])
def test_sqlite_files_deleted_under_a_process_stop_its_changes_and_others_starts(corral, http_engine, lost):
    worker_id = corral.add(http_engine().url)
    if lost == "the folder":
        shutil.rmtree(corral.data_dir)
    elif lost == "the folder, by a move":
        corral.data_dir.rename(corral.data_dir.with_name("old"))
    for path in corral.data_dir.glob(lost):
        path.unlink()
    refused = corral.request("POST", f"/workers/{worker_id}/drain", {})
    assert refused.status_code == 503 and "Restart this process" in refused.text
    assert corral.chat().ok
    result = run_corral("serve", "--port", 0, "--data-dir", corral.data_dir)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "Stop every process that still uses the old file" in line
    assert corral.terminate() == 0
