"""Sums of what routers have reported of some workers since a watch began."""

from msgspec import Struct

from corral.domain.workers import Activity


class Totals(Struct):
    faults: int = 0
    responses: int = 0
    wait_secs: float = 0.0
    unanswered: int = 0

    @property
    def requests(self) -> int:
        return self.faults + self.responses

    @property
    def error_rate(self) -> float:
        return self.faults / max(self.requests, 1)

    @property
    def unanswered_share(self) -> float:
        return self.unanswered / max(self.unanswered + self.responses, 1)

    @property
    def mean_wait_secs(self) -> float:
        return self.wait_secs / max(self.responses, 1)

    @property
    def shown(self) -> dict[str, float]:
        return {"requests": self.requests, "errors": self.faults, "mean_wait_secs": round(self.mean_wait_secs, 3)}

    def add(self, before: Activity, now: Activity) -> None:
        self.faults += max(now.faults - before.faults, 0) + max(now.refusals - before.refusals, 0)
        self.responses += max(now.responses - before.responses, 0)
        self.wait_secs += max(now.wait_secs - before.wait_secs, 0)
        self.unanswered += max(now.unanswered - before.unanswered, 0)
