"""SIGTERM and SIGINT while the process is still starting."""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLEAN_UP_SECS = 2


@contextmanager
def interruptible_start(then: Callable[[], None]) -> Iterator[None]:
    """In the block, a signal cancels the task, and soon ends the process. After it, a signal calls `then`.

    Start-up may be blocked in a database driver, where no Python handler runs. So a thread waits for the signal.
    """
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        with reader:
            while (received := reader.recv(1)) and received[0] not in STOP_SIGNALS:
                pass
        if received:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(task.cancel)
            time.sleep(_CLEAN_UP_SECS)
            os._exit(0)

    threading.Thread(target=watch, name="start-up-signals", daemon=True).start()
    previous = signal.set_wakeup_fd(writer.fileno())
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, then)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.close()
