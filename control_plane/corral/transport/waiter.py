"""A task's wait for its connection's next data."""

import asyncio
from collections.abc import Callable

#: Handles new data in the connection's own callback. It returns False if the waiting task must go on.
Handler = Callable[[], bool]


class Waiter:
    """Waking a task resumes every coroutine that it is in, which costs more than all other work on a token."""

    __slots__ = ("_future", "_handler", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._future: asyncio.Future[bool] | None = None
        self._handler: Handler | None = None

    def wait(self, handler: Handler | None = None) -> "asyncio.Future[bool]":
        """Its result says whether the handler ended the wait. What that raises is raised here."""
        self._future, self._handler = self._loop.create_future(), handler
        return self._future

    def offer(self) -> None:
        """For new data, which the handler may take without waking the task."""
        future, handler = self._future, self._handler
        if future is None or handler is None or future.done():
            self.wake()
            return
        try:
            if handler():
                return
            future.set_result(True)
        except Exception as error:
            future.set_exception(error)
        self._future = self._handler = None

    def wake(self) -> None:
        future, self._future, self._handler = self._future, None, None
        if future and not future.done():
            future.set_result(False)
