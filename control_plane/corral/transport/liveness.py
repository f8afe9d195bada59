"""Telling a dead connection from a busy engine: only the first leaves a ping unanswered while new connections work."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from corral.domain.engine_errors import DeadConnection, EngineError

#: How often a connection in use is looked at. One that has been silent for that long is pinged.
CHECK_SECS = 1.0
#: How long a ping may go unanswered before new connections are tried.
PING_SECS = 1.0
_CONFIRMATIONS = 3
_MIN_PAUSE_SECS, _MAX_PAUSE_SECS = 0.6, 5.0
_NEW_PING_TIMEOUT_SECS = 5


def dead_connection() -> DeadConnection:
    return DeadConnection("the connection went silent, though it answers on new ones")


async def is_answered(answer: asyncio.Future[Any], secs: float) -> bool:
    await asyncio.wait([answer], timeout=secs)
    return answer.done()


async def is_dead(answer: asyncio.Future[Any], ping_anew: Callable[[], Awaitable[None]]) -> bool:
    """Waits until a ping's `answer` comes, or several new connections in a row have been answered before it.

    No length of silence is enough by itself, so neither a paused engine nor a stall of this process can mislead it.
    """
    began, confirmations, pause = time.monotonic(), 0, _MIN_PAUSE_SECS
    while confirmations < _CONFIRMATIONS:
        try:
            async with asyncio.timeout(_NEW_PING_TIMEOUT_SECS):
                await ping_anew()
        except (EngineError, TimeoutError):
            confirmations = 0
        else:
            if not confirmations:
                # After an outage, TCP may take as long again to resend what it lost.
                pause = min(max((time.monotonic() - began) / _CONFIRMATIONS, _MIN_PAUSE_SECS), _MAX_PAUSE_SECS)
            confirmations += 1
        if await is_answered(answer, pause):
            return False
    return True
