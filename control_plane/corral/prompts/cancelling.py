"""Cooperative cancellation: a thread cannot be interrupted, so its long loops poll an event."""

import threading
from contextvars import ContextVar

from corral.domain.errors import ClientLeft

#: Provided by the caller that starts the thread, and set when the client leaves.
CANCELLED: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def stop_if_cancelled() -> None:
    if (cancelled := CANCELLED.get()) and cancelled.is_set():
        raise ClientLeft
