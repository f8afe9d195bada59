"""Background loops that outlive any one failure."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from corral.domain.errors import CorralError

log = logging.getLogger(__name__)


async def repeat(work: Callable[[], Awaitable[object]], secs: float, nudge: asyncio.Event | None = None) -> NoReturn:
    """Do the work now, then every `secs`, and at once whenever `nudge` is set."""
    nudge = nudge or asyncio.Event()
    last_failure = None
    while True:
        nudge.clear()
        try:
            await work()
            last_failure = None
        except Exception as error:
            if repr(error) != last_failure:
                log.error("Background work failed: %s", error, exc_info=not isinstance(error, CorralError))
            last_failure = repr(error)
        with suppress(TimeoutError):
            async with asyncio.timeout(secs):
                await nudge.wait()
