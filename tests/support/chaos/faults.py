"""Each fault is a function of the run and a source of chance. It leaves running whatever it stopped."""

import signal
import time
import uuid
from contextlib import contextmanager

from tests.support.corral import error
from tests.support.waiting import wait_for

from .engines import POISON

# Longer than a lease, so that another process takes over, or a call is given up.
_LONG_SECS, _LONG_SHARE = 12, 0.05


def kill_a_runner(run, chance):
    _kill_and_replace(run.cluster, run.cluster.runners, "jobs", chance)


def kill_a_router(run, chance):
    _kill_and_replace(run.cluster, run.cluster.routers, "router", chance, run.ledger.killed_routers)


def stop_a_runner(run, chance):
    with _stopped(chance.choice(run.cluster.runners)):
        _let_time_pass(run, chance)


def stop_a_router(run, chance):
    with _stopped(chance.choice(run.cluster.routers)):
        run.counts["long stops of a router"] += _let_time_pass(run, chance) == _LONG_SECS


def delete_lock_files(run, chance):
    """While a router that shares its folder cannot speak for itself."""
    router = run.cluster.routers[0]
    with _stopped(router):
        for path in router.data_dir.glob("processes/*"):
            path.unlink(missing_ok=True)
        run.let_requests_pass()


def flush_redis(run, chance):
    run.redis.client.flushall()


def restart_redis(run, chance):
    _restart(run, run.redis)


def restart_postgresql(run, chance):
    _restart(run, run.postgres)


def stop_redis(run, chance):
    _pause(run, run.redis, chance)


def stop_postgresql(run, chance):
    _pause(run, run.postgres, chance)


def darken_connections(run, chance):
    chance.choice(run.engines).go_dark(drop_packets=chance.random() < 0.5)


def kill_an_engine(run, chance):
    engine = chance.choice(run.engines)
    engine.crash()
    run.let_requests_pass()
    run.restart_engines()


def swap_a_model(run, chance):
    engine = chance.choice(run.operated)
    engine.crash()
    engine.restart("another-model")
    run.let_requests_pass()
    engine.crash()
    run.restart_engines()


def send_poison(run, chance):
    router, model, name = chance.choice(run.cluster.routers), chance.choice(run.models), f"{POISON}-{uuid.uuid4()}"
    stream = chance.random() < 0.5
    for _ in range(2):
        reply = router.chat(model, {"x-request-id": name}, user=name, stream=stream)
        assert error(reply, 422)["code"] == "poison_request"
    reached = {arrival.engine for arrival in run.ledger.arrivals[name]}
    assert len(reached) <= 2, f"a poison request reached {reached}"
    wait_for(lambda: not any(engine.is_up for engine in reached))
    run.restart_engines()


FAULTS = (
    *(kill_a_runner, kill_a_router, stop_a_runner, stop_a_router, delete_lock_files),
    *(flush_redis, restart_redis, restart_postgresql, stop_redis, stop_postgresql),
    *(darken_connections, kill_an_engine, swap_a_model, send_poison),
)


def _kill_and_replace(cluster, processes, part, chance, killed=None):
    index = chance.randrange(len(processes))
    doomed = processes[index]
    if killed is not None:
        killed[doomed] = time.monotonic()
    doomed.kill()
    processes[index] = cluster.start(part, doomed.data_dir)


@contextmanager
def _stopped(process):
    process.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.signal(signal.SIGCONT)


def _restart(run, server):
    server.stop()
    run.let_requests_pass()
    server.start()


def _pause(run, server, chance):
    server.pause()
    try:
        _let_time_pass(run, chance)
    finally:
        server.resume()


def _let_time_pass(run, chance):
    run.let_requests_pass(secs := _LONG_SECS if chance.random() < _LONG_SHARE else 1)
    return secs
