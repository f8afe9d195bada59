"""Putting a worker in a state that an operator must hear of."""

from tests.support.waiting import wait_for
from tests.telemetry.signals import scrape

SUM = {"name": "sum", "prompt": "What is 2 + 2?", "expect": "four", "every_secs": 0.2}


def stick_a_drain(corral, engine, cleanup):
    """Until the engine's gate is set."""
    worker_id = corral.add(engine.url)
    engine.gate.clear()
    cleanup.callback(corral.open_stream(model=engine.models[0]).response.close)
    job = corral.finish(corral.drain(worker_id, timeout_secs=0.1), "failed")
    wait_for(lambda: scrape(corral)("corral_worker_drain_stuck", worker=engine.url))
    return job


def fail_a_check(corral, engine):
    engine.answer = "five"
    corral.add(engine.url)
    corral.ok("PUT", f"/models/{engine.models[0]}", {"checks": [SUM]})
    wait_for(lambda: scrape(corral)("corral_worker_failing_check", worker=engine.url))
