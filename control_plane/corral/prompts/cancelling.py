"""Stopping work on a thread once nobody waits for it. A thread cannot be cancelled, so its long loops ask."""

import threading
from contextvars import ContextVar

from corral.domain.errors import ClientLeft

#: Set by whoever runs the work.
CANCELLED: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def stop_if_cancelled() -> None:
    if (cancelled := CANCELLED.get()) and cancelled.is_set():
        raise ClientLeft
