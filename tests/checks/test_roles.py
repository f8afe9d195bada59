"""Checks of prefill and decode workers, which need partners."""

import grpc
import pytest

from tests.checks.test_quarantine import more_checks
from tests.support.corral import MODEL, steps
from tests.support.waiting import wait_for


def add(corral, grpc_engine, role):
    engine = grpc_engine(kind="sglang")
    engine.role, engine.passes_checks = role, False
    accepted = corral.post_worker(engine.url, worker_type=role)
    engine.id, engine.verified = accepted["worker_id"], steps(corral.finish(accepted))["verify"]["output"]["checks"][0]
    return engine


def test_a_worker_with_no_partner_is_admitted_and_checked_once_it_has_one(corral, grpc_engine):
    prefill = add(corral, grpc_engine, "prefill")
    assert (prefill.verified["outcome"], prefill.checks) == ("no_partners", [])
    assert add(corral, grpc_engine, "decode").verified["outcome"] == "passed"
    wait_for(lambda: len(prefill.checks) >= 3)  # as the partner in the other's two checks, and in its own


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_blame_goes_to_the_one_that_fails_with_several(corral, grpc_engine, role):
    engines = [add(corral, grpc_engine, one) for one in ("prefill", "decode", "prefill", "decode")]
    corral.ok("PUT", f"/models/{MODEL}", {"checks": [{"name": "often", "max_tokens": 2, "every_secs": 0.5}]})
    bad = next(engine for engine in engines if engine.role == role)
    bad.refusal = grpc.StatusCode.INTERNAL
    corral.wait_worker(bad.id, status="not_ready")
    more_checks(engines[-1], 6)
    assert [event["worker_id"] for event in corral.events("worker.quarantined")] == [bad.id]
    bad.refusal = None
    corral.wait_worker(bad.id, status="ready")
