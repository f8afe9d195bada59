"""Running checks: asking a worker and, for `compare: peers`, holding its answer against the others'."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from corral.checks.asking import Asker, Sender
from corral.checks.comparing import Comparer
from corral.checks.partners import MAX_PEERS, ready_peers
from corral.checks.progress import Progress
from corral.checks.results import Result
from corral.domain.check_policy import CheckPolicy, ModelCheck
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Worker
from corral.jobs.periodic import stop
from corral.telemetry.metrics import Metric, counter


class Checker:
    def __init__(
        self, sender: Sender, progress: Progress, policy: CheckPolicy, snapshot: Callable[[], Snapshot]
    ) -> None:
        self.policy, self.progress = policy, progress
        self._asker = Asker(sender, progress, policy, snapshot)
        self._snapshot = snapshot
        self._comparer = Comparer(snapshot, self.ask_peer)
        self._counts: Counter[tuple[str, ...]] = Counter()

    async def run_all(self, worker: Worker, checks: Iterable[ModelCheck]) -> list[Result]:
        running = [asyncio.create_task(self.run(worker, asked)) for asked in checks]
        try:
            return await asyncio.gather(*running)
        finally:
            await stop(running)

    async def run(self, worker: Worker, asked: ModelCheck) -> Result:
        result = await self._asker.ask(worker, asked)
        if result.answer and result.asked.check.compare:
            result = await self._comparer.compare(worker, result, result.answer)
        elif result.failure_if_peers_pass and await self.some_peer_passes(worker, result.asked):
            result = Result(result.asked, "failed", failure=result.failure_if_peers_pass)
        if result.outcome != "no_partners":
            self._counts[(*result.asked.key, result.outcome)] += 1
        return result

    async def some_peer_passes(self, worker: Worker, asked: ModelCheck) -> bool:
        peers = [peer for peer in ready_peers(worker, asked.model, self._snapshot()) if not peer.fails(*asked.key)]
        asking = [asyncio.create_task(self.ask_peer(peer, asked)) for peer in peers[:MAX_PEERS]]
        try:
            for reply in asyncio.as_completed(asking):
                if (await reply).outcome == "passed":
                    return True
            return False
        finally:
            await stop(asking)

    async def ask_peer(self, peer: Worker, asked: ModelCheck) -> Result:
        """With no comparison. It is dropped if the peer leaves service, so that a drained worker has no check."""
        asking = asyncio.create_task(self._asker.ask(peer, asked))
        try:
            while not (await asyncio.wait([asking], timeout=0.5))[0]:
                if (now := self._snapshot().workers.get(peer.id)) is None or now.status != "ready":
                    return Result(asked, "skipped", "it has left service")
            return asking.result()
        finally:
            await stop([asking])

    def metrics(self) -> Iterator[Metric]:
        served = self._snapshot().models
        self._counts = Counter({key: count for key, count in self._counts.items() if key[0] in served})
        yield counter(
            "corral_checks_total", "Checks that this process ran.", ("model", "check", "outcome"), self._counts
        )
