"""A psycopg connection that gives up on a silent server.

TCP's own timeouts are not enough: the kernel of a stopped server, or a proxy, goes on acknowledging.
"""

import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import psycopg

T = TypeVar("T")

SILENCE_SECS = 12.0
_PING_SECS = 3.0
_IS_READ_ONLY = "SELECT pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool"


class BoundedConnection(psycopg.Connection[Any]):
    silence_secs = SILENCE_SECS
    #: If set, it is asked after each silence whether to wait for another.
    is_working: Callable[[], bool] | None = None

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._bounded(gen), *args, **kwargs)

    def is_writable(self) -> bool:
        """False also if the server does not answer quickly."""
        self.silence_secs = _PING_SECS
        try:
            self.autocommit = True
            is_read_only = self.execute(_IS_READ_ONLY).fetchall()[0][0]
            self.autocommit = False
        except psycopg.Error:
            return False
        self.silence_secs = SILENCE_SECS
        return not is_read_only

    def _bounded(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """psycopg resumes this when the socket is ready, and with nothing ready several times a second."""
        try:
            wanted, heard_at = next(steps), time.monotonic()
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self.silence_secs:
                    if not (self.is_working and self.is_working()):
                        self.pgconn.finish()
                        raise psycopg.OperationalError(f"it gave no answer in {self.silence_secs:g} s")
                    heard_at = time.monotonic()
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
