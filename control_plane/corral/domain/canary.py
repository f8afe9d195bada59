"""Judging a new revision against the old one, on real requests."""

import math
from collections.abc import Collection, Mapping

from msgspec import Struct, field

from corral.domain.deployment_specs import Canary
from corral.domain.traffic_totals import Totals
from corral.domain.workers import Activity, Traffic

#: A canary that has had fewer requests than this, while the old revision has had some, is watched for longer.
MIN_REQUESTS, MAX_EXTRA_SECS = 5, 60.0
# So many errors end a watch before its time.
_CLEAR_ERRORS = 3
# Below this, a ratio of two times says more about noise than about the revision.
_MIN_SLOW_SECS = 0.25
# Clients leave for reasons of their own, so far more of them must have left the new revision.
_MAX_EXTRA_UNANSWERED = 0.5
_MIN_SILENT_SECS, _SILENT_RATIO = 15.0, 20


class Comparison(Struct):
    began_at: float
    #: Each router's last report on each of the workers. Sums are kept as it goes, since either may leave.
    reports: dict[str, Activity] | None = None
    new: Totals = field(default_factory=Totals)
    old: Totals = field(default_factory=Totals)
    #: Since when the new revision has had requests, and sent nothing.
    silent_since: float | None = None

    def add(self, traffic: Mapping[tuple[str, str], Traffic], new_ids: Collection[str], now: float) -> None:
        """`traffic` is by worker id and router id. The new revision's counts are taken from its start."""
        reports, has_progress, is_busy = dict(self.reports or {}), False, False
        for (worker_id, router_id), one in traffic.items():
            before = reports.get(key := f"{worker_id} {router_id}", Activity())
            if worker_id in new_ids:
                self.new.add(before, one.activity)
                has_progress |= one.activity.progress > before.progress
                is_busy |= one.in_flight > 0
            elif self.reports is not None:
                self.old.add(before, one.activity)
            reports[key] = one.activity
        self.reports = reports
        self.silent_since = (self.silent_since or now) if is_busy and not has_progress else None

    def secs_left(self, limits: Canary, now: float) -> float:
        lacks_requests = self.old.requests > 0 and self.new.requests < MIN_REQUESTS
        is_unanswered = (self.silent_since is not None or self.new.unanswered > 0) and not self.new.responses
        return self.began_at + limits.secs + (MAX_EXTRA_SECS if lacks_requests or is_unanswered else 0) - now

    def fault(self, limits: Canary, now: float, *, is_final: bool) -> str | None:
        """Why the new revision is worse, if it is. Before the end, only what is beyond doubt counts."""
        new, old = self.new, self.old
        if new.faults >= (1 if is_final else _CLEAR_ERRORS) and new.error_rate > old.error_rate + limits.max_error_rate:
            return f"it failed {new.faults} of {new.requests} requests, and the old one {old.faults} of {old.requests}"
        is_clear = new.unanswered >= (1 if is_final and not new.responses else _CLEAR_ERRORS)
        if is_clear and new.unanswered_share > old.unanswered_share + _MAX_EXTRA_UNANSWERED:
            return f"it left {new.unanswered} request(s) unanswered, and answered {new.responses}"
        if not old.responses:
            return None
        silent_secs = now - (self.silent_since or now)
        if silent_secs > max(_MIN_SILENT_SECS, _SILENT_RATIO * old.mean_wait_secs):
            return f"it sent nothing for {silent_secs:.0f} s, while the old one answered in {old.mean_wait_secs:.2f} s"
        if not new.responses or not (is_final or new.responses >= 2 * MIN_REQUESTS):
            return None
        # Prompts differ, and a new replica's cache is cold, so a few requests must be far slower.
        ratio = limits.max_latency_ratio * (1 + 2 / math.sqrt(min(new.responses, old.responses)))
        if new.mean_wait_secs > max(ratio * old.mean_wait_secs, _MIN_SLOW_SECS):
            return f"its answers took {new.mean_wait_secs:.2f} s to begin, and the old one's {old.mean_wait_secs:.2f} s"
        return None
