"""The metrics of a router's dealings with each worker. They go when its target does."""

import math
from collections.abc import Collection, Iterator
from typing import get_args

from corral.domain.engine_reports import RankLoad
from corral.domain.workers import Circuit
from corral.routing.target import Target
from corral.telemetry.metrics import Metric, counter, gauge

_LABELS = ("worker", "role")
_CIRCUITS = get_args(Circuit)


def target_metrics(targets: Collection[Target]) -> Iterator[Metric]:
    named: dict[tuple[str, ...], Target] = {(t.worker.spec.url, t.worker.spec.worker_type): t for t in targets}
    yield counter(
        "corral_legs_total",
        "Legs that this router sent to the worker.",
        _LABELS,
        {name: target.requests_total for name, target in named.items()},
    )
    yield counter(
        "corral_leg_faults_total",
        "Failures that counted against the worker's circuit.",
        _LABELS,
        {name: target.faults_total for name, target in named.items()},
    )
    yield gauge(
        "corral_legs_in_flight",
        "Legs that this router has at the worker.",
        _LABELS,
        {name: target.in_flight for name, target in named.items()},
    )
    yield gauge(
        "corral_circuit_state",
        "0 is closed, 1 half open and 2 open.",
        _LABELS,
        {name: _CIRCUITS.index(target.traffic.circuit) for name, target in named.items()},
    )
    yield gauge(
        "corral_legs_limit",
        "The most legs that this router may have at the worker, if its capacity is declared or learned.",
        _LABELS,
        {name: target.limit for name, target in named.items() if target.limit < math.inf},
    )
    # With a model, so that a rule can compare a worker with its peers.
    seen = {(*name, min(t.worker.model_ids, default="")): t.traffic.activity for name, t in named.items()}
    yield counter(
        "corral_legs_answered_total",
        "Legs that the worker has begun to answer.",
        (*_LABELS, "model"),
        {name: activity.responses for name, activity in seen.items()},
    )
    yield counter(
        "corral_leg_wait_seconds_total",
        "The time that those legs waited for the worker's first output.",
        (*_LABELS, "model"),
        {name: activity.wait_secs for name, activity in seen.items()},
    )
    polled = {name: loads for name, target in named.items() if (loads := _reported(target))}
    yield gauge(
        "corral_engine_waiting_requests",
        "Requests in the engine's queue, at its last report.",
        _LABELS,
        {name: sum(load.num_waiting_reqs for load in loads) for name, loads in polled.items()},
    )
    yield gauge(
        "corral_engine_kv_usage_ratio",
        "The share of the KV cache in use on the engine's fullest rank, at its last report.",
        _LABELS,
        {name: max(load.token_usage for load in loads) for name, loads in polled.items()},
    )


def _reported(target: Target) -> list[RankLoad]:
    return [rank.load.report for rank in target.ranks if rank.load.report]
