"""Running calls side by side."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


async def run_all(calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest, and is raised.

    Before Python 3.13, a TaskGroup can swallow a cancellation that comes together with a failure.
    """
    if len(calls) == 1:
        return [await calls[0]]
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
