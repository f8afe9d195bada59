"""Where a recorded request's time went."""

from typing import NamedTuple

from corral.domain.request_records import RequestRecord

_MIN_SECS = 0.0005


class Phase(NamedTuple):
    #: It completes "The time was spent ...".
    name: str
    secs: float


def phases(record: RequestRecord) -> list[Phase]:
    """Those that took any time. They add up to the request's duration."""
    found = [Phase("waiting in the queue", record.queue_secs)]
    if record.tries:
        *earlier, last = record.tries
        found.append(Phase("on tries that failed", sum(one.duration_secs for one in earlier)))
        # A stream that was moved had its first token in an earlier try.
        to_first_token = (record.first_token_secs or 0) - last.started_secs
        if to_first_token > 0:
            found.append(Phase("waiting for the worker's first token", to_first_token))
            found.append(Phase("generating", last.duration_secs - to_first_token))
        else:
            found.append(Phase("at the worker", last.duration_secs))
    found.append(Phase("in the router", record.duration_secs - sum(phase.secs for phase in found)))
    return [phase for phase in found if phase.secs >= _MIN_SECS]
