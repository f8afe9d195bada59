"""Corral's own workers, by role."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.processes import WorkerProcess

ROLES = ("encode", "prefill", "decode")


@contextmanager
def workers(model, *arguments, **counts):
    """Yields lists of workers by role. They start side by side."""

    def start(role):
        port = ["--bootstrap-port", 0] if role in ("encode", "prefill") else []
        worker = WorkerProcess(model, "--role", role, "--cache-mb", 128, *port, *arguments)
        started.append(worker)
        worker.role = role
        worker.expect(r"serving \S+ as ")

    started = []
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(start, [role for role, count in counts.items() for _ in range(count)]))
        yield {role: [worker for worker in started if worker.role == role] for role in counts}
    finally:
        for worker in started:
            worker.kill()


def register(corral, *members, **spec):
    accepted = [corral.post_worker(worker.url, worker_type=worker.role, **spec) for worker in members]
    for worker, one in zip(members, accepted, strict=True):
        corral.finish(one)
        worker.id = one["worker_id"]
