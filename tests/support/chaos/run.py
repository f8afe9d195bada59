"""The run: clients, an operator, and one fault after another."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import requests

from tests.support.cluster import Cluster
from tests.support.corral import Stream
from tests.support.http_engine import ANSWER
from tests.support.servers import Postgres, Redis
from tests.support.waiting import wait_for

from .engines import FaultyGrpc, FaultyHttp
from .faults import FAULTS
from .ledger import Ledger, Period, Sent

_REQUESTS_PER_SEC = 20
_COMMANDS_BETWEEN_FAULTS = 3
# Of each model. A poison request kills two, so three are never drained.
_STEADY, _OPERATED = 3, 2
_NEXT_COMMANDS = {
    None: ["add"],
    "ready": ["drain", "remove"],
    "not_ready": ["drain", "wait"],
    "drained": ["resume", "remove"],
    # Commands also overtake jobs that are under way, or whose runner has just been killed.
    "pending": ["drain", "remove", *["wait"] * 8],
    "draining": ["resume", *["wait"] * 8],
}


class Chaos:
    models = ("over-http", "over-grpc")

    def __init__(self, folder, tokenizer_folder, seed):
        self._folder, self._tokenizer_folder, self._seed = folder, tokenizer_folder, seed
        self._stop = threading.Event()
        self._accepted = []
        #: By engine, the period since it was seen to be drained or removed.
        self._safe_to_stop = {}
        #: Those whose last command got a 503, and so may yet have been committed.
        self._in_doubt = set()
        self.ledger, self.counts = Ledger(), Counter()

    def run(self, faults, kinds=FAULTS):
        with ExitStack() as stack:
            self._set_up(stack)
            with ThreadPoolExecutor(1000) as self._pool:
                self._threads = [self._pool.submit(self._operate), self._pool.submit(self._send_requests)]
                try:
                    self._inject(faults, kinds)
                finally:
                    self._stop.set()
                for thread in self._threads:
                    thread.result()
            self._check_jobs()
            # Before the processes' logs are checked, so that a long run's verdict is not lost to a traceback there.
            counts, violations = self.ledger.verdict()
            print(f"{len(violations)} violations, in {dict(self.counts + counts)}", flush=True)
            assert not violations, "\n".join(violations)
        return self.counts + counts

    def let_requests_pass(self, secs=1):
        goal = len(self.ledger.sent) + secs * _REQUESTS_PER_SEC
        self._wait(lambda: len(self.ledger.sent) >= goal)

    def restart_engines(self):
        for engine in self.engines:
            if not engine.is_up:
                engine.restart()
        steady = {engine.url for engine in self.engines if engine not in self.operated}
        self._wait(lambda: steady <= {w["url"] for w in self._workers() or () if w["status"] == "ready"})

    def _set_up(self, stack):
        self.postgres, self.redis = (stack.enter_context(closing(kind())) for kind in (Postgres, Redis))
        self.engines, self.operated = [], []
        for number in range(_STEADY + _OPERATED):
            pair = (
                FaultyHttp(self.ledger, self.models[0]),
                FaultyGrpc(self.ledger, self.models[1], self._tokenizer_folder),
            )
            self.engines += [stack.enter_context(closing(engine)) for engine in pair]
            self.operated += pair if number >= _STEADY else ()
        cluster = self.cluster = Cluster(self._folder, self.postgres.url, self.redis.url, routers=2)
        stack.enter_context(closing(cluster))
        cluster.runners.append(cluster.start("jobs", cluster.routers[0].data_dir))
        for engine in self.engines:
            cluster.api.add(engine.url)
        wait_for(lambda: all(len(router.model_names()) == len(self.models) for router in cluster.routers))

    def _inject(self, faults, kinds):
        chance = random.Random(self._seed)
        order = [fault for _ in range(0, faults, len(kinds)) for fault in chance.sample(kinds, len(kinds))]
        for fault in order[:faults]:
            self._let_commands_pass()
            if any(thread.done() for thread in self._threads):
                return
            fault(self, chance)
            self.counts["faults"] += 1
            if self.counts["faults"] % 50 == 0:
                print(f"{self.counts['faults']} of {faults} faults", flush=True)
        self._let_commands_pass()

    def _let_commands_pass(self):
        goal = len(self._accepted) + _COMMANDS_BETWEEN_FAULTS
        self._wait(lambda: len(self._accepted) >= goal)

    def _wait(self, condition):
        wait_for(lambda: condition() or any(thread.done() for thread in self._threads), "progress", 120)

    def _send_requests(self):
        """At a steady rate, so that requests that hang hold up no others."""
        chance, sending = random.Random(self._seed), []
        for number in count():
            before = time.monotonic()
            if self._stop.wait(1 / _REQUESTS_PER_SEC):
                break
            # The engines run in this process, so they all freeze with it, and that is no fault that was planned.
            if (secs := time.monotonic() - before) > 2:
                print(f"This process stood still for {secs:.0f} s from {before:.0f}", flush=True)
            # As a load balancer would, it sends none to a router that is known to be dead.
            router = chance.choice([one for one in self.cluster.routers if one not in self.ledger.killed_routers])
            model, stream = chance.choice(self.models), chance.random() < 0.5
            self.ledger.sent.append(sent := Sent(f"chat-{number}", router, model, stream and model == self.models[0]))
            sending.append(self._pool.submit(self._chat, sent, model, stream))
        for request in sending:
            request.result()

    def _chat(self, sent, model, stream):
        try:
            response = sent.router.chat(model, {"x-request-id": sent.id}, user=sent.id, stream=stream)
            sent.had_begun = response.ok
            if not response.ok:
                sent.failure = response.headers.get("x-smg-error-code", f"status {response.status_code}")
            elif stream:
                whole = Stream(response).finish()
                sent.failure = whole.error["code"] if whole.error else _unless_right(whole.text)
            else:
                sent.failure = _unless_right(response.json()["choices"][0]["message"]["content"])
        except requests.Timeout:
            sent.failure = "hung"
        except requests.RequestException:
            sent.failure = "connection lost"
        sent.ended_at = time.monotonic()

    def _workers(self):
        """None while the database is down."""
        listing = self.cluster.api.request("GET", "/workers")
        return None if listing.status_code == 503 else listing.json()["workers"]

    def _operate(self):
        chance = random.Random(self._seed)
        while not self._stop.wait(0.1):
            if (listed := self._workers()) is None:
                continue
            workers = {engine: next((w for w in listed if w["url"] == engine.url), None) for engine in self.operated}
            for engine, worker in workers.items():
                is_safe = worker is None or worker["status"] == "drained"
                if is_safe and engine not in self._safe_to_stop and engine not in self._in_doubt:
                    self.ledger.safe_to_stop.append(self._safe_to_stop.setdefault(engine, Period(engine)))
                    self.counts["drains watched"] += 1
            worker = workers[engine := chance.choice(self.operated)]
            if (command := chance.choice(_NEXT_COMMANDS[worker and worker["status"]])) != "wait":
                self._command(command, engine, worker)

    def _command(self, command, engine, worker):
        if command in ("add", "resume") and (period := self._safe_to_stop.pop(engine, None)):
            period.end = time.monotonic()
        path = f"/workers/{worker['id']}" if worker else "/workers"
        call = {"add": ("POST", path, {"url": engine.url}), "remove": ("DELETE", path)}
        reply = self.cluster.api.request(*call.get(command, ("POST", f"{path}/{command}")))
        # A removal may have ended since the listing, and the database may be down.
        assert reply.status_code in (202, 404, 503) or engine in self._in_doubt, reply.text
        if reply.status_code == 202:
            self._accepted.append(reply.json())
            self._in_doubt.discard(engine)
        elif reply.status_code == 503 and command in ("add", "resume"):
            self._in_doubt.add(engine)

    def _check_jobs(self):
        api = self.cluster.api
        wait_for(
            lambda: not any(api.get(f"/jobs?state={state}")["total"] for state in ("queued", "running", "waiting")),
            "every job to end",
        )
        for accepted in self._accepted:
            job = wait_for(lambda accepted=accepted: (job := api.job(accepted))["finished_at"] and job)
            # A drain rightly fails while a router stays silent past its lease.
            is_unproven = "has gone silent" in (job["error"] or "") and self.counts["long stops of a router"]
            assert job["state"] == "succeeded" or "superseded" in job["error"] or is_unproven, job
            self.counts[f"jobs {job['state']}"] += 1
        wait_for(lambda: {worker["status"] for worker in self._workers()} <= {"ready", "drained"})


def _unless_right(text):
    return None if text == ANSWER else f"the wrong answer {text!r}"
