"""Scaling, planning replicas and judging a canary, on a simulated clock."""

import random
from types import SimpleNamespace

import msgspec
import pytest

from corral.domain import replica_plan
from corral.domain.autoscaling import Load, Scaler
from corral.domain.canary import Comparison
from corral.domain.decoding import convert
from corral.domain.deployment_specs import Autoscaling, Canary, DeploymentSpec
from corral.domain.deployment_status import DeploymentState
from corral.domain.deployments import Deployment, Replica, Revision
from corral.domain.traffic_totals import Totals
from corral.domain.workers import Activity, Traffic
from corral.routing.work import Work


def counts(limits, *spells):
    """The number of replicas at the end of each spell, which is its seconds and the fields of each second's load."""
    scaler, count, now, found = Scaler(), 1, 0, []
    for secs, fields in spells:
        for now in range(now + 1, now + secs + 1):  # noqa: B020
            scaler.observe(Load(now, 1, ready=count, **fields))
            count = decision.replicas if (decision := scaler.decide(limits, count, 0)) else count
        found.append(count)
    return found


def test_it_follows_work_up_at_once_and_down_after_a_while():
    busy, quiet = {"requests": 4, "work_secs": 4}, {"requests": 1, "work_secs": 0.1}
    assert counts(Autoscaling(max=20), (15, busy), (200, busy), (150, quiet), (150, quiet)) == [6, 6, 6, 1]
    assert counts(Autoscaling(max=5), (100, busy)) == [5]
    assert counts(Autoscaling(max=20, target_wait_secs=0.5), (100, busy)) == [8]


def test_slots_and_waits_count_where_prompts_are_short():
    assert counts(Autoscaling(max=20), (100, {"running": 100, "capacity": 16})) == [7]
    assert counts(
        Autoscaling(max=3), (100, {"requests": 1, "queued_secs": 1}), (60, {"requests": 1, "queued_secs": 5})
    ) == [1, 3]


def test_an_encoders_work_is_its_images_and_not_their_waits():
    work = Work()
    work.record_image(0.5, was_alone=True)
    for place in range(1, 6):
        work.record_image(0.5 * place, was_alone=False)
    assert work.secs == pytest.approx(3, rel=0.1)
    assert work.queued_secs == pytest.approx(5, rel=0.1)


@pytest.mark.parametrize(
    ("new", "old", "is_final", "is_fault"),
    [
        (Totals(1, 9, 1), Totals(0, 90, 9), False, False),
        (Totals(1, 9, 1), Totals(0, 90, 9), True, True),
        (Totals(1, 99, 10), Totals(0, 900, 90), True, False),
        (Totals(10, 90, 9), Totals(100, 900, 90), True, False),
        (Totals(0, 4, 2), Totals(0, 90, 9), True, False),
        (Totals(0, 100, 50), Totals(0, 900, 90), False, True),
        (Totals(0, 100, 20), Totals(0, 900, 9), True, False),
        (Totals(unanswered=1), Totals(), True, True),
        (Totals(unanswered=1), Totals(0, 90, 9), False, False),
        (Totals(0, 7, 1, unanswered=3), Totals(0, 90, 9, unanswered=5), True, False),
    ],
)
def test_a_canary_is_judged_against_the_old_revision(new, old, is_final, is_fault):
    assert bool(Comparison(0, new=new, old=old).fault(Canary(), 10, is_final=is_final)) == is_fault


def test_decode_replicas_without_prefill_are_not_called_ready():
    roles = {"prefill": {"replicas": 0}, "decode": {"replicas": 1}}
    spec = convert({"engine": "corral", "model": "m", "roles": roles}, DeploymentSpec)
    replica = SimpleNamespace(role="decode", template=1, state="running", is_live=True, is_blocked=False, worker_id="w")
    deployment = Deployment("chat", "uid", "api", 0, Revision(1, spec, 1), promoted=(1,))
    state = DeploymentState(deployment, [replica], {"w": SimpleNamespace(status="ready")})
    assert (state.status, state.reason) == ("stopped", "it has 0 prefill replicas, so the others cannot answer")


@pytest.mark.parametrize(("wanted", "words"), [(0, "1 replica(s) to stop"), (2, "0 of 2 replica(s) ready, 1 to stop")])
def test_progress_counts_ready_replicas_only_if_some_are_wanted(wanted, words):
    spec = convert({"command": ["x"], "replicas": wanted}, DeploymentSpec)
    replica = Replica("chat-1", "chat", "regular", 1, 0, state="stopping")
    deployment = Deployment("chat", "uid", "api", 0, Revision(1, spec, 1), promoted=(1,))
    assert DeploymentState(deployment, [replica], {}).progress == words


def test_a_canary_that_hangs_fails_and_one_with_no_traffic_passes():
    comparison = Comparison(0)
    assert comparison.secs_left(Canary(), 20) == 0
    for now in range(1, 18):
        assert comparison.fault(Canary(), now - 1, is_final=False) is None
        old = Traffic(activity=Activity(progress=now, responses=now, wait_secs=now / 10))
        comparison.add({("new", "router"): Traffic(in_flight=1), ("old", "router"): old}, {"new"}, now)
    assert "sent nothing for 16 s" in comparison.fault(Canary(), 17, is_final=False)


ROLES = {"encode": {"replicas": 1}, "prefill": {"replicas": 3}, "decode": {"replicas": 2}}


@pytest.mark.parametrize("rollout", [(1, 0), (3, 0), (0, 1), (2, 2)])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"replicas": 4}, {"replicas": 4}),
        ({"replicas": 5}, {"replicas": 2}),
        ({"roles": ROLES},) * 2,
        ({"replicas": 2}, {"roles": ROLES}),
    ],
)
def test_a_rollout_ends_and_keeps_its_bounds_in_any_order_of_events(before, after, rollout):
    policy = dict(zip(("max_surge", "max_unavailable"), rollout, strict=True))
    old, new = (
        Revision(n, convert({"command": ["x"], "rollout": policy, **one}, DeploymentSpec), n)
        for n, one in ((1, before), (2, after))
    )
    deployment = Deployment("d", "uid", "api", 0, new, old, promoted=(1, 2), phase="replace")
    for seed in range(20):
        chance, replicas, workers = random.Random(seed), {}, {}

        def add(template, role, status, replicas=replicas, workers=workers):
            name = str(len(workers))
            replicas[name] = Replica(name, "d", role, template, len(workers), "running", name)
            workers[name] = SimpleNamespace(status=status)

        for role, one in old.spec.by_role.items():
            for _ in range(one.replicas):
                add(1, role, "ready")
        for _ in range(100):
            plan = replica_plan.plan(DeploymentState(deployment, [*replicas.values()], workers), lambda one: 0, 0)
            for replica, _ in plan.retire:
                replicas[replica.name] = msgspec.structs.replace(replica, state="draining")
            for template, role in plan.add:
                add(template, role, "pending")
            state = DeploymentState(deployment, [*replicas.values()], workers)
            for role in deployment.wanted.keys() & old.spec.by_role.keys():
                wanted = deployment.wanted[role]
                assert state.count_ready(role) >= wanted - policy["max_unavailable"]
                assert len(state.of(role)) <= max(wanted + policy["max_surge"], old.spec.by_role[role].replicas)
            if policy["max_surge"] and "roles" in after:
                assert any(
                    all(state.count_ready(role, one.template) for role in one.spec.by_role if role != "encode")
                    for one in (old, new)
                )
            if not (moving := [one for one in replicas.values() if not state.is_ready(one)]):
                break
            if (chosen := chance.choice(moving)).is_live:
                workers[chosen.name].status = "ready"
            else:
                del replicas[chosen.name]
        assert state.is_settled and not state.old
