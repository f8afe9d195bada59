"""Corral's scaling code on a simulated clock, against the smallest fixed fleet and the best concurrency rule.

It takes traces in the format of the Azure LLM inference traces. Each is played four times, thinned to a daily curve.
"""

import csv
import heapq
import math
import random
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.routing.report import verdict
from corral.domain.autoscaling import Load, Scaler
from corral.domain.deployment_specs import Autoscaling

_REPEATS, _HOUR_SECS = 4, 3600
_PREFILL_TOKENS_PER_SEC, _TOKEN_SECS, _START_SECS = 1000, 0.03, 60
_LIMITS = Autoscaling(min=1, max=100)
_SHARE_ON_TIME = 0.95

#: Gives the number of replicas, from a second's load and the current number.
Rule = Callable[[Load, int], int]


class Request(NamedTuple):
    at: float
    prefill_secs: float
    decode_secs: float


class Result(NamedTuple):
    #: The mean number of replicas, with those that are starting or draining.
    cost: float
    on_time: float

    @property
    def counts(self) -> bool:
        return self.on_time >= _SHARE_ON_TIME


@dataclass(eq=False)
class _Replica:
    started_at: float
    ready_at: float
    #: When its last prefill ends, and its last request.
    free_at: float = 0.0
    done_at: float = 0.0


def read_requests(path: Path, seed: int) -> list[Request]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    times = [datetime.fromisoformat(row["TIMESTAMP"][:26]).timestamp() for row in rows]
    requests, chance = [], random.Random(seed)
    for repeat in range(_REPEATS):
        for row, time in zip(rows, times, strict=True):
            at = repeat * _HOUR_SECS + time - times[0]
            if chance.random() < 0.15 + 0.85 * math.sin(math.pi * at / (_REPEATS * _HOUR_SECS)) ** 2:
                prefill_secs = int(row["ContextTokens"]) / _PREFILL_TOKENS_PER_SEC
                requests.append(Request(at, prefill_secs, int(row["GeneratedTokens"]) * _TOKEN_SECS))
    return sorted(requests)


def simulate(requests: Sequence[Request], rule: Rule, initial: int) -> Result:
    """Each request goes to the ready replica with the least prefill left. The rule is asked once a second."""
    replicas, end = [_Replica(0, 0) for _ in range(initial)], _REPEATS * _HOUR_SECS
    coming, on_time, paid_secs = deque(requests), 0, 0.0
    # Heaps. A router learns of a request's wait at its first token.
    endings: list[float] = []
    first_tokens: list[tuple[float, float]] = []
    for now in range(1, end + 1):
        arrived, work_secs, queued_secs = 0, 0.0, 0.0
        while coming and coming[0].at < now:
            request = coming.popleft()
            replica = min(replicas, key=lambda one: (one.ready_at > request.at, max(one.free_at, request.at)))
            begins_at = max(replica.free_at, replica.ready_at, request.at)
            replica.free_at = begins_at + request.prefill_secs
            replica.done_at = max(replica.done_at, replica.free_at + request.decode_secs)
            heapq.heappush(endings, replica.free_at + request.decode_secs)
            heapq.heappush(first_tokens, (replica.free_at, begins_at - request.at))
            on_time += begins_at - request.at <= _LIMITS.target_wait_secs
            arrived, work_secs = arrived + 1, work_secs + request.prefill_secs
        while endings and endings[0] <= now:
            heapq.heappop(endings)
        while first_tokens and first_tokens[0][0] <= now:
            queued_secs += heapq.heappop(first_tokens)[1]
        ready = sum(one.ready_at <= now for one in replicas)
        wanted = rule(Load(now, 1, arrived, work_secs, queued_secs, len(endings), 0, ready), len(replicas))
        replicas += [_Replica(now, now + _START_SECS) for _ in range(wanted - len(replicas))]
        while len(replicas) > wanted:
            leaving = replicas.pop()
            paid_secs += min(max(leaving.done_at, now), end) - leaving.started_at
    return Result((paid_secs + sum(end - one.started_at for one in replicas)) / end, on_time / len(requests))


def corral_rule() -> Rule:
    scaler = Scaler()

    def rule(load: Load, current: int) -> int:
        scaler.observe(load)
        decision = scaler.decide(_LIMITS, current, idle_secs=0)
        return decision.replicas if decision else current

    return rule


def concurrency_rule(target: float, scale_down_secs: int) -> Rule:
    """The last minute's mean of the requests in flight, over a target for each replica."""
    in_flight, needs = deque[int](maxlen=60), deque[int](maxlen=max(scale_down_secs, 1))

    def rule(load: Load, current: int) -> int:
        in_flight.append(load.running)
        needs.append(_LIMITS.clamp(math.ceil(statistics.fmean(in_flight) / target)))
        return max(needs)

    return rule


def _best_concurrency_rules(requests: Sequence[Request], fixed: Result) -> Iterator[tuple[Result, str]]:
    """For each delay, the highest target that counts. The search ends once it costs more than the fixed fleet."""
    for scale_down_secs in (0, 60, 180):
        for target in (12 * 0.97**step for step in count()):
            result = simulate(requests, concurrency_rule(target, scale_down_secs), 1)
            if result.counts or result.cost > fixed.cost:
                yield result, f"Concurrency of {target:.2f}, scaling down after {scale_down_secs} s"
                break


def _describe(name: str, result: Result) -> str:
    too_late = "" if result.counts else ", so it does not count"
    return f"  {name:<48} {result.cost:6.2f} replicas, {result.on_time:.1%} on time{too_late}"


@click.command()
@click.argument("traces", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--seed", default=1, help="For the thinning.")
def main(traces: Sequence[Path], seed: int) -> None:
    for path in traces:
        requests = read_requests(path, seed)
        print(f"{path.name}: {len(requests):,} requests. On time is a wait of {_LIMITS.target_wait_secs:g} s or less")
        fleets = (simulate(requests, lambda load, current: current, size) for size in count(1))
        fixed = next(result for result in fleets if result.counts)
        own, rules = simulate(requests, corral_rule(), 1), list(_best_concurrency_rules(requests, fixed))
        for result, name in ((fixed, "The smallest fixed fleet"), *rules, (own, "Corral")):
            print(_describe(name, result))
        best = min((result for result, _ in rules if result.counts), default=None)
        for name, other, target in (("the fixed fleet", fixed, 0.62), ("the best concurrency rule", best, 0.92)):
            if other and own.counts:
                print(f"  Against {name}: {own.cost / other.cost:.3f}  {verdict(own.cost / other.cost, target)}")


if __name__ == "__main__":
    main()
