from typing import get_args

import pytest

from corral.domain.errors import Conflict
from corral.domain.specs import WorkerSpec
from corral.domain.workers import TRANSITIONS, Lifecycle, Trigger
from corral.store import workers


def moves():
    return [(before, trigger, after) for trigger, row in TRANSITIONS.items() for before, after in row.items()]


def test_the_table_covers_every_trigger_and_has_no_dead_end():
    assert TRANSITIONS.keys() == set(get_args(Trigger))
    changes = [(before, after) for before, _, after in moves() if before != after]
    assert {before for before, _ in changes} == {after for _, after in changes} == set(get_args(Lifecycle))


def test_only_the_proof_ends_a_drain_and_only_a_resume_undoes_one():
    out = ("draining", "drained")
    assert {(before, trigger) for before, trigger, after in moves() if after == "drained"} == {
        ("draining", "drain_proven")
    }
    assert {(trigger, after) for before, trigger, after in moves() if before in out and after not in out} == {
        ("resume", "pending")
    }


async def test_a_transition_that_the_table_lacks_changes_nothing(database):
    worker = await database.write(workers.insert, WorkerSpec("http://gpu:1"), None, "test")
    draining = await database.write(workers.transition, worker.id, "drain", drain_reason="new fan")
    assert (draining.lifecycle, draining.drain_reason) == ("draining", "new fan")
    with pytest.raises(Conflict) as refusal:
        await database.write(workers.transition, worker.id, "activate", drain_reason=None)
    assert refusal.value.code == "invalid_transition"
    assert await database.read(workers.require, worker.id) == draining
