"""Background loops that outlive any one failure."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, NoReturn

from corral.domain.errors import CorralError
from corral.store.calls import StoreUnavailable

log = logging.getLogger(__name__)

_CANCEL_AGAIN_SECS = 0.2


async def repeat(work: Callable[[], Awaitable[object]], secs: float, nudge: asyncio.Event | None = None) -> NoReturn:
    """Do the work now, then every `secs`, and at once whenever `nudge` is set."""
    nudge = nudge or asyncio.Event()
    last_failure = None
    while True:
        nudge.clear()
        try:
            await work()
            last_failure = None
        except StoreUnavailable:
            pass  # the outage is logged where it is found
        except Exception as error:
            if repr(error) != last_failure:
                log.error("Background work failed: %s", error, exc_info=not isinstance(error, CorralError))
            last_failure = repr(error)
        with suppress(TimeoutError):
            async with asyncio.timeout(secs):
                await nudge.wait()


async def stop(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel the tasks until they have ended. Libraries can swallow a cancellation that meets a reply or a timeout."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=_CANCEL_AGAIN_SECS)
    await asyncio.gather(*tasks, return_exceptions=True)
