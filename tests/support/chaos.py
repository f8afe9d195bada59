"""Traffic through two routers, while workers come and go and the control plane's parts are made to fail."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from tests.support.cluster import Cluster
from tests.support.corral import content
from tests.support.http_engine import ANSWER, HttpEngine
from tests.support.servers import Postgres, Redis
from tests.support.waiting import wait_for

FAULTS = ("kill a runner", "flush Redis", "restart Redis", "restart PostgreSQL")
_COMMANDS_BETWEEN_FAULTS = 4
_NEXT_COMMANDS = {
    None: ["add"],
    "ready": ["drain", "remove"],
    "drained": ["resume", "remove"],
    # Commands also overtake jobs that are under way, or whose runner has just been killed.
    "pending": ["drain", "remove", "wait", "wait", "wait", "wait"],
    "draining": ["resume", "wait", "wait", "wait", "wait"],
}


class Chaos:
    def __init__(self, folder, seed):
        self._folder, self._seed = folder, seed
        self._stop = threading.Event()
        self._accepted = []
        #: For each engine that was seen to be drained or removed, how many requests it had had by then.
        self._frozen = {}
        self.counts = Counter()

    def run(self, faults):
        with ExitStack() as stack:
            self._postgres, self._redis = (stack.enter_context(closing(kind())) for kind in (Postgres, Redis))
            cluster = Cluster(self._folder, self._postgres.url, self._redis.url, runners=2, routers=2)
            self._cluster = stack.enter_context(closing(cluster))
            anchor, *self._engines = (stack.enter_context(closing(HttpEngine().start())) for _ in range(5))
            cluster.api.add(anchor.url)
            wait_for(lambda: all(router.model_names() for router in cluster.routers))
            with ThreadPoolExecutor() as pool:
                self._threads = [pool.submit(self._operate), *(pool.submit(self._chat, r) for r in cluster.routers)]
                try:
                    self._inject(faults)
                finally:
                    self._stop.set()
                for thread in self._threads:
                    thread.result()
            self._check_the_end()
        return self.counts

    def _inject(self, faults):
        chance = random.Random(self._seed)
        order = [fault for _ in range(0, faults, len(FAULTS)) for fault in chance.sample(FAULTS, len(FAULTS))]
        for fault in order[:faults]:
            self._let_commands_pass()
            if fault == "kill a runner":
                index = chance.randrange(len(self._cluster.runners))
                self._cluster.runners[index].kill()
                self._cluster.runners[index] = self._cluster.start("jobs")
            elif fault == "flush Redis":
                self._redis.client.flushall()
            else:
                server = self._redis if fault == "restart Redis" else self._postgres
                server.stop()
                self._let_requests_pass()
                server.start()
            self.counts["faults"] += 1
        self._let_commands_pass()

    def _let_commands_pass(self):
        goal = len(self._accepted) + _COMMANDS_BETWEEN_FAULTS
        self._wait(lambda: len(self._accepted) >= goal)

    def _let_requests_pass(self):
        goal = self.counts["requests"] + 20
        self._wait(lambda: self.counts["requests"] >= goal)

    def _wait(self, condition):
        wait_for(lambda: condition() or any(thread.done() for thread in self._threads), "progress", 120)

    def _chat(self, router):
        while not self._stop.wait(0.02):
            assert content(router.chat()) == ANSWER
            stream = router.open_stream().finish()
            assert (stream.text, stream.error) == (ANSWER, None)
            self.counts["requests"] += 2

    def _operate(self):
        chance, api = random.Random(self._seed), self._cluster.api
        while not self._stop.wait(0.1):
            listing = api.request("GET", "/workers")
            if listing.status_code == 503:
                continue
            engine = chance.choice(self._engines)
            worker = next((w for w in listing.json()["workers"] if w["url"] == engine.url), None)
            status = worker and worker["status"]
            self._check_idle(engine, status)
            command = chance.choice(_NEXT_COMMANDS[status])
            if command == "wait":
                continue
            if command in ("add", "resume"):
                self._frozen.pop(engine, None)
            path = f"/workers/{worker['id']}" if worker else "/workers"
            call = {"add": ("POST", path, {"url": engine.url}), "remove": ("DELETE", path)}
            reply = api.request(*call.get(command, ("POST", f"{path}/{command}")))
            # A removal may have ended since the listing, and the database may be down.
            assert reply.status_code in (202, 404, 503), reply.text
            if reply.status_code == 202:
                self._accepted.append(reply.json())

    def _check_idle(self, engine, status):
        if status in (None, "drained") and engine not in self._frozen:
            self._frozen[engine] = len(engine.requests)
            self.counts["drains watched"] += 1
        if engine in self._frozen:
            assert len(engine.requests) == self._frozen[engine], "a request reached a drained worker"

    def _check_the_end(self):
        api = self._cluster.api
        wait_for(
            lambda: not any(api.get(f"/jobs?state={state}")["total"] for state in ("queued", "running", "waiting"))
        )
        for accepted in self._accepted:
            wait_for(lambda accepted=accepted: api.job(accepted)["finished_at"])
            job = api.job(accepted)
            assert job["state"] == "succeeded" or "superseded" in job["error"], job
            self.counts[f"jobs {job['state']}"] += 1
        wait_for(lambda: {worker["status"] for worker in api.get("/workers")["workers"]} <= {"ready", "drained"})
        for engine in self._frozen:
            self._check_idle(engine, "drained")
