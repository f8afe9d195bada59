"""The REST API, under requests that schemathesis makes from its OpenAPI document."""

import json
from itertools import count
from urllib.parse import quote_from_bytes

import requests
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.support.corral import MODEL
from tests.support.waiting import wait_for

# Values that JSON Schema allows, or that its generators seldom make, and that databases and codecs choke on.
ODD_TEXTS = [
    "\0",
    "a\0b",
    "\ud800",
    "\uffff",
    "\n",
    "%",
    "nan",
    "inf",
    "1e999",
    "9" * 5000,
    "9999-12-31T23:59:59-23:59",
]
ODD_VALUES = [*ODD_TEXTS, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 1e308, 5e-324, None, [], {}]
PAUSE = {"name": "pause", "wait": {"secs": 1}}


def spoiled(value, draw):
    """With one odd value or key, at any depth."""
    if isinstance(value, list) and value:
        return [spoiled(value[0], draw), *value[1:]]
    if isinstance(value, dict) and value:
        key = draw(st.sampled_from(list(value)))
        if draw(st.integers(0, 9)) == 9:
            return value | {draw(st.sampled_from(ODD_TEXTS)): value[key]}
        return value | {key: spoiled(value[key], draw)}
    return draw(st.sampled_from(ODD_VALUES))


class Fuzzer:
    """Its control plane has no runner, prober or router. So new workers stay pending, and nothing dials those."""

    def __init__(self, start_corral, http_engine, in_background, database_url):
        self._ready, self.unregistered, self._in_background = http_engine("vllm"), http_engine(), in_background
        whole = start_corral("--database-url", database_url, folder="whole")
        worker_id = whole.add(self._ready.url)
        (router,) = whole.get("/routers")["routers"]
        failed = whole.chat("unknown")
        wait_for(lambda: whole.get("/requests")["total"])
        whole.kill()
        self.corral = start_corral("--database-url", database_url, "--only", "api", "--local-engines", "command")
        self._ids = {
            "worker_id": worker_id,
            "router_id": router["id"],
            "model_id": MODEL,
            "job_id": self.corral.post_worker(self.unregistered.url)["job_id"],
            "name": "fuzzed",
            "number": 1,
            "replica": "none",
            "request_id": failed.headers["x-request-id"],
            "key_id": self.corral.make_key("first", "viewer")["id"],
        }
        self._numbers = count()
        self.corral.declare("pause", PAUSE)
        self.corral.ok("PUT", "/fleet", {"models": {}})  # the history's first apply

    def run(self, random_seed, examples):
        """The statuses that each operation answered with."""
        import schemathesis  # not while tests are collected

        schema = schemathesis.openapi.from_dict(self.corral.get("/schema"), config=schemathesis.Config())
        operations = sorted((result.ok() for result in schema.get_all_operations()), key=lambda one: one.path)
        statuses = {operation.label: set() for operation in operations}
        with requests.Session() as session:
            for operation in operations:
                # Any text is a valid id, so only a body or a query can break the schema.
                can_be_invalid = len(operation.body) or len(operation.query)
                for mode in schemathesis.GenerationMode if can_be_invalid else [schemathesis.GenerationMode.POSITIVE]:

                    @seed(random_seed)
                    @settings(
                        max_examples=examples,
                        phases=[Phase.generate],
                        database=None,
                        deadline=None,
                        suppress_health_check=list(HealthCheck),
                    )
                    @given(operation.as_strategy(mode), st.data())
                    def send(case, data):
                        statuses[case.operation.label].add(self._send(session, self._request(case, data.draw)))

                    send()
        return statuses

    def sweep(self, odd):
        """Puts one value in every query parameter and top-level field in turn, which a short run would not."""
        with requests.Session() as session:
            for path, operations in self.corral.get("/schema")["paths"].items():
                for method, operation in operations.items():
                    request = {"method": method.upper(), "url": self.corral.url + path.format(**self._ids)}
                    for parameter in operation.get("parameters", ()):
                        if parameter["in"] == "query":
                            self._send(session, request | {"params": {parameter["name"]: odd}})
                    if body := operation.get("requestBody"):
                        for field in body["content"]["application/json"]["schema"]["properties"]:
                            sound = self._with_real_names({}, f"{method.upper()} {path}")
                            self._send(session, request | {"json": sound | {field: odd}})

    def _request(self, case, draw):
        is_real, is_odd = draw(st.integers(0, 5)) < 5, draw(st.booleans())
        if is_real:
            case.path_parameters = {name: self._ids[name] for name in case.path_parameters}
            case.query = case.query | {name: self._ids[name] for name in case.query.keys() & self._ids}
            case.body = self._with_real_names(case.body, case.operation.label)
            if case.operation.label in ("GET /workflows/{name}", "DELETE /workflows/{name}"):
                self.corral.declare("fuzzed", PAUSE)
            elif case.operation.label == "DELETE /notifications/{name}":
                self.corral.ok("PUT", "/notifications/fuzzed", {"url": self.unregistered.url})
            elif case.operation.label in ("GET /routes/{name}", "DELETE /routes/{name}"):
                self.corral.ok("PUT", "/routes/fuzzed", {"split": {MODEL: 1}})
            elif "/deployments/{name}" in case.operation.label:
                self.corral.request("PUT", "/deployments/fuzzed", {"command": ["never-run"]}).raise_for_status()
        request = case.as_transport_kwargs(base_url=self.corral.url)
        if is_odd and isinstance(case.body, dict):
            request.pop("json", None)
            request["data"] = json.dumps(spoiled(case.body, draw), default=repr)
        elif is_odd and (names := [parameter.name for parameter in case.operation.query]):
            odd = str(draw(st.sampled_from(ODD_VALUES))).encode(errors="surrogatepass")
            request["params"] = f"{draw(st.sampled_from(names))}={quote_from_bytes(odd)}"
        return request

    def _with_real_names(self, body, label):
        """The document cannot say what a URL looks like, or which names exist."""
        if not isinstance(body, dict):
            return body
        url = f"{self.unregistered.url}/shard{next(self._numbers)}"
        match label, body:
            case "POST /workers", _:
                return body | {"url": url}
            case "PUT /workers/{worker_id}", _:
                return body | {"url": self._ready.url}
            case "POST /maintenance", _:
                return {"action": "drain"} | body | {"pool": None, "labels": {}, "worker_ids": [self._ids["worker_id"]]}
            case "POST /jobs", _:
                return body | {"workflow": "pause", "pool": None, "labels": {}, "worker_ids": None}
            case "PUT /workflows/{name}", _:
                return body | {"steps": [PAUSE], "on_failure": []}
            case "PUT /notifications/{name}", _:
                return {"url": url} | {name: body[name] for name in body.keys() & {"format"}}
            case "PUT /routes/{name}", _:
                return body | {"split": {MODEL: 1}}
            case "PUT /deployments/{name}", _:
                return body | {"engine": None, "command": ["never-run"], "kubernetes": None, "roles": None}
            case "POST /deployments/{name}/scale", _:
                return {"replicas": 1} | body | {"role": None}
            case "POST /keys", _:
                return {"role": "inference"} | body | {"name": f"key {next(self._numbers)}"}
            case "PUT /fleet", {"pools": dict(pools)}:
                return body | {"pools": {name: {"workers": [f"{url}/{n}"]} for n, name in enumerate(pools)}}
        return body

    def _send(self, session, request):
        answer = self._in_background(session.request, **request, stream=True, allow_redirects=False, timeout=60)
        if request["method"] != "GET" and request["url"].endswith(("/fleet", "/rollback")):
            # The answer waits for its job to be run or cancelled.
            wait_for(lambda: answer.done() or self._cancel_applies())
        with answer.result() as response:
            text = "" if "event-stream" in response.headers.get("content-type", "") else response.text
        is_unready = response.status_code == 503 and request["url"].endswith("/readiness")
        assert response.status_code < 500 or is_unready, f"{request}\n{text}\n{self.corral.output[-3000:]}"
        return response.status_code

    def _cancel_applies(self):
        for job in self.corral.get("/jobs?workflow=apply&limit=1")["jobs"]:
            if not job["finished_at"]:
                self.corral.accept("POST", f"/jobs/{job['id']}/cancel")


def test_no_request_is_answered_with_a_server_error(start_corral, http_engine, in_background, postgres):
    # PostgreSQL refuses more than SQLite does.
    fuzzer = Fuzzer(start_corral, http_engine, in_background, postgres.new_database())
    statuses = fuzzer.run(random_seed=0, examples=6)
    # With no job runner, no replica is ever made.
    del statuses["GET /deployments/{name}/replicas/{replica}/log"]
    assert [label for label, seen in statuses.items() if seen <= {400, 404}] == []
    for odd in ("a\0b", 2**64):
        fuzzer.sweep(odd)
    assert fuzzer.unregistered.probes == fuzzer.unregistered.requests == []
