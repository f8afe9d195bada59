"""The shortest waiting prompt goes first, where an engine computes prompts one after another."""

import asyncio
import random
import time

from corral.dispatch.queueing import QueueLimits, Queues
from corral.domain.engine_reports import RankLoad
from corral.domain.policies import Parameters
from corral.domain.snapshot import Snapshot
from corral.domain.specs import ROLES, WorkerSpec
from corral.domain.workers import Facts, ServedModel, Worker
from corral.routing.breaker import BreakerSettings
from corral.routing.capacity import LearnedCapacity
from corral.routing.prefixes import TOKEN_BYTES, PromptBytes
from corral.routing.request import RouteRequest
from corral.routing.table import RoutingTable
from corral.routing.target import Shared
from corral.telemetry.context import RequestContext


def test_only_an_engine_that_had_room_while_requests_waited_takes_prompts_in_turn():
    for reports, takes_turns in [([(4, 9), (4, 2), (3, 0), (4, 0)], False), ([(2, 3), (5, 0)], True)]:
        learned = LearnedCapacity()
        for running, waiting in reports:
            learned.take_report([RankLoad(0, running, waiting)], running + waiting, 1.0)
        assert bool(learned.prefills_in_turn_until) == takes_turns


async def test_prompts_wait_for_a_busy_worker_and_the_shortest_goes_first():
    shared = Shared(BreakerSettings(5, 2, 10), print, print, print, prefills_in_turn_until=time.monotonic() + 600)
    table = RoutingTable(dict.fromkeys(ROLES, "cache_and_load"), Parameters(), shared)
    facts = Facts("http://gpu", "vllm", None, None, (ServedModel("m", "m"),))
    spec = WorkerSpec(facts.url)
    worker = Worker("id", "api", 0, spec, None, False, None, 1, "active", None, None, None, False, facts, None)
    table.apply(Snapshot(1, {"id": worker}), {})
    queues, target = Queues(table, QueueLimits(10, 10, 60)), table.targets["id"]
    shared.on_room, target.learned.prefills_in_turn_until = queues.on_room, shared.prefills_in_turn_until
    # So slow that only first tokens make room.
    load = target.ranks[0].load
    load.end_prefill(load.begin_prefill(1000, is_visible=True, now=0), is_answered=True, now=1000)
    started = asyncio.Queue()

    async def send(tokens):
        route = RouteRequest("m", {}, prompt=PromptBytes(random.randbytes(tokens * TOKEN_BYTES)), streams=True)
        if not queues.can_start(route, context := RequestContext()):
            await queues.wait(route, context, 1, None)
        started.put_nowait((tokens, table.select(route).answering))

    sending = [asyncio.create_task(send(tokens)) for tokens in (1000, 9000, 8000, 3000, 5000)]
    await asyncio.sleep(0)
    assert (started.qsize(), queues.waiting) == (2, 3)
    order = []
    for _ in sending:
        tokens, reservation = await started.get()
        order.append(tokens)
        reservation.release()
    assert order == [1000, 9000, 3000, 5000, 8000]
