"""A control plane process, driven over HTTP as a user would."""

import json
import sqlite3
import textwrap
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import openai
import requests

from tests.support.processes import CORRAL, Process, run_corral
from tests.support.waiting import wait_for

MODEL = "test-model"
ADMIN_KEY = "admin-secret"
HELLO = [{"role": "user", "content": "Hello"}]
FAST_PROBES = ("--health-check-interval-secs", 0.1, "--model-info-interval-secs", 0.2)
NO_CHECKS = ("--disable-builtin-check",)
NO_PROBES = ("--disable-health-check",)


class Corral(Process):
    def __init__(self, data_dir, *arguments, command="serve", env=None, program=CORRAL):
        super().__init__([*program, command, "--port", 0, "--data-dir", data_dir, *arguments], env)
        self.data_dir = data_dir
        scheme, port = self.expect(r"serving at (https?)://\S+:(\d+)\S*\n").groups()
        self.port, self.url = int(port), f"{scheme}://127.0.0.1:{port}"
        self.headers = {}

    def request(self, method, path, body=None, headers=None, **options):
        headers = self.headers | (headers or {})
        return requests.request(method, self.url + path, json=body, headers=headers, timeout=120, **options)

    def ok(self, method, path, body=None, status=200):
        response = self.request(method, path, body)
        assert response.status_code == status, response.text
        return response.json()

    def get(self, path):
        return self.ok("GET", path)

    def accept(self, method, path, body=None):
        return self.ok(method, path, body, status=202)

    def post_worker(self, url, **spec):
        return self.accept("POST", "/workers", {"url": url, **spec})

    def add(self, url, **spec):
        """Register a worker, wait until it is ready, and return its id."""
        accepted = self.post_worker(url, **spec)
        self.finish(accepted)
        return accepted["worker_id"]

    def drain(self, worker_id, **options):
        return self.accept("POST", f"/workers/{worker_id}/drain", options)

    def declare(self, name, *steps, **fields):
        return self.ok("PUT", f"/workflows/{name}", {"steps": steps, **fields})

    def run(self, workflow, **fields):
        return self.accept("POST", "/jobs", {"workflow": workflow, **fields})

    def children(self, accepted):
        """Oldest first."""
        return self.get(f"/jobs?parent_id={accepted.get('job_id') or accepted['id']}")["jobs"][::-1]

    def apply(self, text, status=202, **query):
        response = self.request("PUT", "/fleet", data=textwrap.dedent(text).encode(), params=query)
        assert response.status_code == status, response.text
        return response.json()

    def events(self, kind):
        """Oldest first."""
        return self.get(f"/events?kind={kind}")["events"][::-1]

    def worker(self, worker_id):
        return self.get(f"/workers/{worker_id}")

    def wait_worker(self, worker_id, **expected):
        def matching():
            info = self.worker(worker_id)
            return info if expected.items() <= info.items() else None

        return wait_for(matching, lambda: f"{expected} in {self.worker(worker_id)}")

    def job(self, accepted):
        return self.get(f"/jobs/{accepted.get('job_id') or accepted['id']}")

    def finish(self, accepted, state="succeeded"):
        """Wait for the job to end, in the given state."""
        wait_for(lambda: self.job(accepted)["finished_at"], lambda: f"the end of {self.job(accepted)}", 120)
        job = self.job(accepted)
        assert job["state"] == state, job
        return job

    def chat(self, model=MODEL, headers=None, **fields):
        body = {"model": model, "messages": HELLO, **fields}
        return self.request("POST", "/v1/chat/completions", body, headers, stream=bool(fields.get("stream")))

    @contextmanager
    def unanswered_chat(self, **fields):
        """A client that leaves at the block's end."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(
                "POST", "/v1/chat/completions", json.dumps({"model": MODEL, "messages": HELLO, **fields})
            )
            yield

    def open_stream(self, **fields):
        return Stream(self.chat(stream=True, **fields))

    def make_key(self, name, role, **fields):
        return self.ok("POST", "/keys", {"name": name, "role": role, **fields}, status=201)

    def model_names(self):
        return [model["id"] for model in self.get("/v1/models")["data"]]

    @contextmanager
    def database_locked(self):
        with closing(sqlite3.connect(self.data_dir / "corral.db", timeout=30, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    def openai(self, key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def cli(self, *arguments, env=None):
        return run_corral(*arguments, "--server", self.url, env=env)


class Stream:
    """A streamed chat whose response has begun."""

    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.response = response
        self.worker_url = routed_to(response)

    def finish(self):
        lines = (line for line in self.response.content.splitlines() if line and not line.startswith(b":"))
        data = [line.removeprefix(b"data:").strip() for line in lines]
        events = [json.loads(item) for item in data if item != b"[DONE]"]
        choices = [choice for event in events for choice in event.get("choices", ())]
        self.text = "".join(choice["delta"].get("content") or "" for choice in choices)
        self.finish_reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
        self.error = next((event["error"] for event in events if "error" in event), None)
        return self


def routed_to(response):
    assert response.status_code == 200, response.text
    return response.headers["x-smg-routed-worker-id"]


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def error(response, status):
    """The error in the response, which must have the one error shape."""
    assert response.status_code == status, response.text
    found = response.json()["error"]
    assert found.keys() == {"message", "type", "code", "param"}
    return found


def steps(job):
    return {step["name"]: step for step in job["steps"]}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}
