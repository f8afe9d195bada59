"""Driving deployments as a user would."""

import json
import os
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from tests.support.processes import ROOT
from tests.support.waiting import wait_for

ENGINE = [sys.executable, "-S", str(ROOT / "tests/deployments/engine.py")]
ALLOW_COMMANDS = ("--local-engines", "command", "--worker-startup-check-interval", 0.1)
NO_CANARY = {"canary": {"secs": 0}}


def scripted(*arguments, **fields):
    """The spec of a deployment of the scripted engine."""
    return {"command": [*ENGINE, "--port", "{port}"], "args": list(map(str, arguments)), "rollout": NO_CANARY, **fields}


def put(corral, spec, name="chat"):
    return corral.accept("PUT", f"/deployments/{name}", spec)


def deploy(corral, spec, name="chat"):
    corral.finish(put(corral, spec, name))
    return corral.get(f"/deployments/{name}")


def wait_deployment(corral, name="chat", condition=None, **expected):
    def matching():
        info = corral.get(f"/deployments/{name}")
        return info if expected.items() <= info.items() and (condition is None or condition(info)) else None

    return wait_for(matching, lambda: f"{expected} in {corral.get(f'/deployments/{name}')}", 120)


def pids(info):
    return {replica["pid"] for replica in info["replicas"]}


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def end_replicas(data_dir):
    """They outlive Corral, so whoever started it must end them. Only those that its own records name."""
    for path in (data_dir / "replicas").glob("*.json"):
        record = json.loads(path.read_text())
        with suppress(OSError):
            stat = open(f"/proc/{record['pid']}/stat").read()  # noqa: PTH123, SIM115
            if stat.rpartition(")")[2].split()[19] == record["start_time"]:
                os.killpg(record["pid"], signal.SIGKILL)


class Answers(Counter):
    """By text, or by status for an error."""

    def wait_for_more(self, answer, count=5):
        goal = self[answer] + count
        wait_for(lambda: self[answer] >= goal, lambda: f"more of {answer!r} in {self}", 120)


@contextmanager
def chatting(corral, clients=2, pause_secs=0.02, **fields):
    """Chat all through the block."""
    stop, answers, lock = threading.Event(), Answers(), threading.Lock()

    def chat():
        while not stop.wait(pause_secs):
            response = corral.chat(**fields)
            answer = (
                response.json()["choices"][0]["message"]["content"]
                if response.ok
                else (response.status_code, response.text)
            )
            with lock:
                answers[answer] += 1

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(chat) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
        for client in running:
            client.result()
