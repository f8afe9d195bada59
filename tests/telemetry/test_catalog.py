"""The page, the dashboard and the alert rules, against what real processes expose."""

import json
import re
from collections import defaultdict

import pytest
import yaml

from tests.support.corral import MODEL
from tests.support.deployments import ALLOW_COMMANDS, deploy, scripted
from tests.support.processes import ROOT, WorkerProcess
from tests.support.waiting import wait_for
from tests.telemetry.signals import JSON_LOG, ended, scrape, scrape_worker
from tests.telemetry.troubles import fail_a_check, stick_a_drain

MONITORING = ROOT / "deploy/monitoring"
#: Prometheus adds these labels to every series, and makes the series `up`.
TARGET = {"job", "instance"}
#: Labels whose values have a series only while a worker is in that state.
PASSING = {"corral_worker_failing_check": {"quarantined"}}
MATCHERS = r"\{([^}]*)\}"
GROUPING = r"\b(?:by|on) \(([^)]*)\)"


def queries():
    """Each expression, with the labels that its legend or its summary names."""
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"], re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            yield metric, [label]
    for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            yield rule["expr"], re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])


def check_query(expression, shown, samples):
    values = defaultdict(lambda: defaultdict(set), up=defaultdict(set))
    for sample in samples:
        for label, value in {"__name__": sample.name, **sample.labels}.items():
            values[sample.name][label].add(value)
    bare = re.sub(rf"{GROUPING}|\[[^]]*\]", " ", expression)
    # What is left of names that are no function's must be operators or metrics.
    selectors = re.findall(rf"\b(?!(?:and|or|unless|sum|max|min|group_left)\b)([a-z_]\w*)\b(?!\()(?:{MATCHERS})?", bare)
    grouped = [set(labels.split(", ")) for labels in re.findall(GROUPING, expression)]
    assert selectors, expression
    for name, matchers in selectors:
        assert name in values, f"No process has {name}, for {expression}"
        matched = re.findall(r'(\w+)(=~|!~|!=|=)"([^"]*)"', matchers)
        for label in {*shown, *(label for label, *_ in matched)}.union(*grouped) - TARGET:
            assert label in values[name], f"{name} has no label {label}, for {expression}"
        for label, _, pattern in matched:
            if label not in TARGET | PASSING.get(name, set()) and not pattern.startswith("$"):
                assert any(re.fullmatch(pattern, one) for one in values[name][label]), f"No {label} is {pattern}"


def documented():
    rows = re.findall(r"^\| `(corral_\w+)` \|([^|]*)\|", (ROOT / "docs/observability.md").read_text(), re.M)
    return {name: re.findall(r"`(\w+)`", labels) for name, labels in rows}


def exposed(families):
    return {
        family.name + "_total" * (family.type == "counter"): sorted(family.samples[0].labels.keys() - {"le"})
        for family in families
        if not family.name.startswith("process_")
    }


def test_a_worker_counts_its_calls_and_all_that_is_named_is_exposed(
    start_corral, dead_cluster, http_engine, grpc_engine, tiny_model, cleanup, receiver
):
    discovery = ("--service-discovery", "--selector", "app=a")
    corral = start_corral(*discovery, *ALLOW_COMMANDS, "--policy", "least_load", "--load-monitor-interval", 0.2)
    worker = WorkerProcess(tiny_model, "--served-model-name", MODEL, "--cache-mb", 16, "--metrics-port", 0, *JSON_LOG)
    cleanup.callback(worker.kill)
    corral.finish(corral.apply(f"models: {{{MODEL}: {{checks: []}}}}"))  # the worker would count them
    corral.add(worker.url)
    chat = {"messages": [{"role": "user", "content": "Tell me a story. " * 8}], "max_tokens": 4, "ignore_eos": True}
    usage = [corral.chat(headers={"x-request-id": name}, **chat).json()["usage"] for name in ("cold", "warm")][-1]
    prompt, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    ended(worker, "cold")
    record = ended(worker, "warm")
    assert [record[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")] == [prompt, cached, 4]
    own = scrape_worker(worker)
    assert own.by("outcome", "corral_worker_requests_total") == {"completed": 2}
    kinds = ("prompt", "cached", "computed_prompt", "output")
    assert [own(f"corral_worker_{kind}_tokens_total") for kind in kinds] == [2 * prompt, cached, 2 * prompt - cached, 8]
    assert own("corral_worker_time_to_first_token_seconds_count") == 2
    assert own("corral_worker_token_gap_seconds_count") == 6
    assert own("corral_worker_kv_capacity_tokens") > own("corral_worker_running_requests") == 0

    # Some series begin with their first event.
    corral.ok("PUT", "/notifications/pager", {"url": receiver.hook})
    corral.add(grpc_engine("polled").url)
    worker_down = http_engine(models=["down"])
    corral.add(worker_down.url)
    worker_down.stop()
    corral.chat("down")
    corral.finish(corral.post_worker(http_engine(api_key="right").url, api_key="wrong"), "failed")
    wait_for(lambda: scrape(corral)("corral_jobs_total", state="failed"))
    wait_for(lambda: scrape(corral)("corral_engine_kv_usage_ratio") is not None)
    wait_for(lambda: scrape(corral)("corral_discovery_problems", scope="cluster") == 1)
    wait_for(lambda: scrape(corral)("corral_notification_backlog") is not None)
    corral.add((full := http_engine(models=["full"])).url, capacity=1)
    corral.ok("PUT", "/routes/route", {"split": {"full": 1}})
    full.gate.clear()
    with corral.unanswered_chat(model="route"), corral.unanswered_chat(model="route"):
        wait_for(lambda: scrape(corral)("corral_queue_requests", model="full", priority="standard") == 1)
        full.gate.set()
        wait_for(lambda: scrape(corral)("corral_route_requests_total", route="route", model="full") == 2)
    deploy(corral, scripted("--model", "deployed"))
    wait_for(lambda: scrape(corral)("corral_deployment_replicas", state="ready") == 1)
    stick_a_drain(corral, http_engine(models=["held"]), cleanup)
    fail_a_check(corral, http_engine(models=["wrong"]))
    plane = scrape(corral)
    assert exposed(plane.families + own.families) == {name: sorted(labels) for name, labels in documented().items()}
    for expression, shown in queries():
        check_query(expression, shown, plane.samples + own.samples)
    for wrong in ("rate(corral_x[5m])", "sum by (x) (corral_workers)", 'corral_workers{status="x"}', "up / x"):
        with pytest.raises(AssertionError):
            check_query(wrong, [], plane.samples)
