"""What a process spends on a block of a test."""

import threading
from contextlib import contextmanager

import psutil


@contextmanager
def costing_at_most(process, *, megabytes, cpu_secs, what=""):
    """Of peak resident memory above that at the start, and of CPU time, which a loaded machine changes little."""
    measured, ended = psutil.Process(process.pid), threading.Event()
    sizes, cpu_before = [measured.memory_info().rss], sum(measured.cpu_times()[:2])

    def sample():
        while not ended.wait(0.005):
            sizes.append(measured.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        ended.set()
        sampler.join()
    assert max(*sizes, measured.memory_info().rss) - sizes[0] < megabytes << 20, what
    assert sum(measured.cpu_times()[:2]) - cpu_before < cpu_secs, what
