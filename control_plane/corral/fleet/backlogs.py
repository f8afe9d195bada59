"""What waits for someone outside Corral: events for their receivers, and jobs for an approval."""

from collections.abc import Callable, Iterable, Iterator

from corral.fleet import approvals
from corral.store import declarations
from corral.store.database import Database, Transaction
from corral.telemetry.metrics import Metric, gauge, single


class Backlogs:
    def __init__(self, database: Database, on_workflows: Callable[[Iterable[str]], None]) -> None:
        self._database = database
        self._on_workflows = on_workflows
        self._events: dict[tuple[str, ...], float] = {}
        self._approvals = 0

    async def refresh(self) -> None:
        self._events, self._approvals, workflows = await self._database.read(_read)
        self._on_workflows(workflows)

    def metrics(self) -> Iterator[Metric]:
        yield gauge(
            "corral_notification_backlog", "Events that a receiver has yet to get.", ("receiver",), self._events
        )
        yield single("corral_jobs_awaiting_approval", "Jobs that wait to be approved or rejected.", self._approvals)


def _read(tx: Transaction) -> tuple[dict[tuple[str, ...], float], int, list[str]]:
    receivers = declarations.receivers(tx)
    events: dict[tuple[str, ...], float] = {(name,): declarations.backlog(tx, one) for name, one in receivers.items()}
    return events, len(approvals.awaiting(tx)), list(declarations.all_workflows(tx))
