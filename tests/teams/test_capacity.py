"""Learning a capacity from timing alone, with simulated engines on a simulated clock."""

import random
import statistics
from dataclasses import dataclass

import pytest

from corral.routing.capacity import LearnedCapacity

STEP_SECS, TOKEN_SECS = 0.01, 0.01
#: Each gives a request's prefill time, in the times of one token, and its answer's tokens.
WORKLOADS = {
    "alike": lambda chance: (5, 50),
    "mixed answers": lambda chance: (5, chance.randint(20, 200)),
    "mixed prompts": lambda chance: (chance.choice([10, 100]), chance.randint(20, 60)),
}


@dataclass(eq=False)
class Request:
    prefill: int
    tokens: int
    sent_at: float
    in_flight: int
    done: float = 0
    answered_at: float | None = None


def simulate(workload, slots, *, streams, slowdown=0.0, clients=40, learns=True, seed=0):
    """The work done in the second half, and the values that were learned then."""
    chance, learned, sent, work, values = random.Random(seed), LearnedCapacity(), [], 0, []
    for step in range(steps := 6000):
        now, limit = 1 + step * STEP_SECS, (learns and learned.limit) or clients
        while len(sent) < min(clients, limit):
            sent.append(Request(*WORKLOADS[workload](chance), now, len(sent) + 1))
        if learned.value and step % 50 == 0:
            learned.check(is_full=len(sent) >= limit, now=now)
        running = sent[:slots]
        speed = STEP_SECS / TOKEN_SECS / (1 + slowdown * (len(running) - 1))
        now += STEP_SECS
        for one in running:
            one.done += speed * chance.uniform(0.9, 1.1)
            has_ended = one.done >= one.prefill + one.tokens
            if one.answered_at is None and (one.done >= one.prefill if streams else has_ended):
                one.answered_at = now
                learned.record_output(sent.index(one) + 1)
            if has_ended:
                sent.remove(one)
                times = one.answered_at - one.sent_at, now - one.sent_at
                learned.record_end(one.in_flight, *times, None if streams else one.tokens, now)
        if step > steps / 2:
            work += speed * len(running)
            values.append(learned.value)
    return work, values


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_an_engines_slots_are_found(workload, streams):
    for slots in (2, 4, 8):
        _, values = simulate(workload, slots, streams=streams)
        assert slots * 0.85 <= statistics.median(value or 0 for value in values) <= slots * 1.25 + 1, slots


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("slowdown", [0, 0.1])
def test_an_engine_with_no_queue_loses_little_to_a_wrong_guess(workload, streams, slowdown):
    unlimited, limited = (
        simulate(workload, 1000, streams=streams, slowdown=slowdown, learns=one)[0] for one in (False, True)
    )
    assert limited > 0.85 * unlimited


def test_a_pause_of_the_engine_teaches_nothing():
    learned = LearnedCapacity()
    learned.record_end(1, 0.01, 0.01, 4, 1.0)
    for number in range(1, 60):
        learned.record_output(1)
        learned.record_end(number, 0.3, 0.3, 4, 2 + number / 2000)
    assert learned.value is None
