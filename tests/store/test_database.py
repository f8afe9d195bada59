import asyncio
import threading

import pytest

from corral.domain.snapshot import Snapshot
from corral.domain.specs import WorkerSpec
from corral.store import leases, snapshots, workers


def add(tx, port):
    return workers.insert(tx, WorkerSpec(f"http://gpu:{port}"), None, "test")


def ports(snapshot):
    return {worker.endpoint.address.port for worker in snapshot.workers.values()}


async def test_a_failed_write_takes_nothing_from_those_that_share_its_commit(database):
    announced, writer_is_free = [], threading.Event()
    database.on_commit(lambda changes: announced.append(changes.revision))

    def add_then_fail(tx):
        add(tx, 2)
        raise ValueError("no")

    calls = [(lambda tx: writer_is_free.wait(),), (add, 1), (add_then_fail,), (add, 3)]
    writes = asyncio.gather(*(database.write(*call) for call in calls), return_exceptions=True)
    await asyncio.sleep(0)
    writer_is_free.set()
    assert isinstance((await writes)[2], ValueError)
    snapshot = await database.read(snapshots.load, Snapshot())
    assert (ports(snapshot), snapshot.revision) == ({1, 3}, 2)
    assert announced == [None, 1, 2]


async def test_a_write_whose_caller_left_is_still_announced(database):
    announced = asyncio.Event()
    database.on_commit(lambda changes: announced.set())
    write = asyncio.create_task(database.write(add, 1))
    await asyncio.sleep(0)
    write.cancel()
    await announced.wait()
    assert ports(await database.read(snapshots.load, Snapshot())) == {1}


async def test_a_snapshot_read_in_steps_equals_one_read_whole(database):
    kept, changed, deleted = [await database.write(add, port) for port in (1, 2, 3)]
    earlier = await database.read(snapshots.load, Snapshot())
    assert await database.read(snapshots.load, earlier) is earlier

    await database.write(workers.transition, changed.id, "job_failed")
    await database.write(workers.delete, deleted.id)
    await database.write(add, 4)
    later = await database.read(snapshots.load, earlier)
    assert later == await database.read(snapshots.load, Snapshot())
    assert ports(later) == {1, 2, 4}
    assert later.workers[kept.id] is earlier.workers[kept.id]
    assert ports(earlier) == {1, 2, 3}


@pytest.mark.parametrize(("secs", "is_taken_over"), [(1000, False), (-1, True)])
async def test_a_lease_has_one_holder_until_it_ends(database, secs, is_taken_over):
    assert await database.write(leases.acquire, "prober", "a", secs)
    assert await database.write(leases.acquire, "prober", "b", 1000) == is_taken_over
    assert await database.write(leases.acquire, "prober", "a", 1000) != is_taken_over
