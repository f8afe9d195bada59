"""`compare: peers`: a vote among a model's workers on the answer to a check."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from corral.checks.answers import Answer, difference
from corral.checks.partners import MAX_PEERS, ready_peers
from corral.checks.results import Result, excerpt, failure_of
from corral.domain.check_policy import ModelCheck
from corral.domain.checks import FailureCode
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Worker

_MAX_REMEMBERED = 10_000
# Workers that were added this close together are equals: which of them became ready first is chance.
_TOGETHER_SECS = 60.0
_NEWCOMER_SECS = 1800.0

#: A model, a check's name, and a role.
_Key = tuple[str, str, str]


class _Winner(NamedTuple):
    asked: ModelCheck
    answer: Answer
    voters: frozenset[str]


class Comparer:
    def __init__(
        self, snapshot: Callable[[], Snapshot], ask: Callable[[Worker, ModelCheck], Awaitable[Result]]
    ) -> None:
        self._snapshot, self._ask = snapshot, ask
        self._winners: LRUCache[_Key, _Winner] = LRUCache(_MAX_REMEMBERED)
        #: By worker id, the last answers of workers that are being registered.
        self._newcomers: TTLCache[_Key, dict[str, tuple[ModelCheck, Answer]]] = TTLCache(
            _MAX_REMEMBERED, _NEWCOMER_SECS
        )

    async def compare(self, worker: Worker, result: Result, answer: Answer) -> Result:
        """The worker has a vote only while it serves. The answer that last won has one too, which breaks ties."""
        asked, tolerance = result.asked, result.asked.check.tolerance
        key, peers = (*asked.key, worker.spec.worker_type), ready_peers(worker, asked.model, self._snapshot())
        earlier = self._earlier_winner(key, asked, [worker, *peers])
        if earlier and (worker.status == "ready" or not peers) and not difference(answer, earlier, tolerance):
            return result
        replies = await asyncio.gather(*(self._ask(peer, asked) for peer in peers[:MAX_PEERS]))
        votes = {peer.id: reply.answer for peer, reply in zip(peers, replies, strict=False) if reply.answer}
        if any(reply.outcome == "busy" for reply in replies) and not votes:
            return replace(result, outcome="busy", note="its peers are too busy to be compared with it")
        if not votes:
            if worker.lifecycle == "pending" and not peers:  # its answer is the model's from now on
                self._winners.pop(key, None)
            outcome = "skipped" if asked.check.expect is None else result.outcome
            return replace(result, outcome=outcome, note="no peer answered, to compare it with", lacks_peers=True)

        newcomers = self._newcomers_votes(key, worker, peers, asked, answer)
        others = [*votes.values(), *newcomers, *filter(None, [earlier])]
        against = [other for other in others if difference(answer, other, tolerance)]
        own_votes = len(others) - len(against) + (worker.status == "ready")
        backing = [sum(not difference(one, other, tolerance) for other in against) for one in against]
        if own_votes > max(backing, default=0):
            self._winners[key] = _Winner(asked, answer, frozenset([worker.id, *votes]))
            return result
        winner = against[backing.index(max(backing))]
        code: FailureCode = "disagrees" if max(backing) > own_votes else "no_majority"
        problem = f"{difference(answer, winner, tolerance)}. It answered {excerpt(answer, worker)}, "
        problem += f"and {'its peers' if code == 'disagrees' else 'a peer'} {excerpt(winner, worker)}"
        failure = failure_of(asked, worker, code, problem, str(answer), f"what its peers answer: {winner}")
        return replace(result, outcome="failed", failure=failure)

    def _newcomers_votes(
        self, key: _Key, worker: Worker, peers: list[Worker], asked: ModelCheck, answer: Answer
    ) -> list[Answer]:
        """A new fleet's first ready worker may be its damaged one, so those that came with it vote while pending."""
        fleet = self._snapshot().workers
        is_new = worker.id in fleet and fleet[worker.id].facts is None
        if not is_new or any(abs(peer.created_at - worker.created_at) > _TOGETHER_SECS for peer in peers):
            return []
        known = self._newcomers.get(key, {}) | {worker.id: (asked, answer)}
        known = {
            name: one for name, one in known.items() if name in fleet and not fleet[name].facts and one[0] == asked
        }
        self._newcomers[key] = dict(list(known.items())[-MAX_PEERS:])
        return [one for _, one in known.values()]

    def _earlier_winner(self, key: _Key, asked: ModelCheck, workers: list[Worker]) -> Answer | None:
        """None once the check has been edited, or all who voted have been replaced."""
        winner = self._winners.get(key)
        is_current = winner and winner.asked == asked and any(worker.id in winner.voters for worker in workers)
        return winner.answer if winner and is_current else None
