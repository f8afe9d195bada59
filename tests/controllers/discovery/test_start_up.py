import shlex
import sys

import pytest

from corral.app.discovery import discovery_loops, read_selection
from corral.app.settings import Settings
from corral.domain.errors import CorralError, StartupError
from tests.support.processes import CORRAL, Process
from tests.support.visitor import Visitor, text
from tests.support.waiting import wait_for

ON = {"service_discovery": True, "selector": ("app=a",)}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"service_discovery": True}, "needs --selector"),
        ({"decode_selector": ("a=b",)}, "--decode-selector does nothing without --service-discovery"),
        ({"service_discovery_port": 8000}, "--service-discovery-port does nothing"),
        *((ON | {"selector": words}, "--selector is empty") for words in [("",), (",",), ("a=b", " ")]),
        *((ON | {"selector": (word,)}, f"has {word!r}") for word in ["app", "app=", "=a", "a!=b", "a==b", "a=é"]),
        (ON | {"selector": ("a=b", "a=c")}, "two values"),
        (ON | {"prefill_selector": ("app=a", "b=c")}, "--selector matches every pod that --prefill-selector does"),
        (ON | {"service_discovery_namespace": ""}, "name one namespace"),
        (ON | {"model_id_from": "label:"}, "give namespace, label:KEY or annotation:KEY"),
    ],
)
def test_bad_flags_are_explained(settings, words):
    with pytest.raises(StartupError) as raised:
        read_selection(Settings(**settings))
    assert words in str(raised.value)


def test_one_query_covers_every_selector():
    selectors = {"prefill_selector": ("x.io/app=a,role=p", "zone=b"), "decode_selector": ("x.io/app=a", "role=d")}
    selection = read_selection(Settings(discovery_provider="kubernetes", **selectors))
    assert selection.label_selector == "role in (d,p),x.io/app in (a)"


async def test_discovery_needs_a_cluster_and_its_extra(tmp_path, monkeypatch):
    with pytest.raises(CorralError, match="run Corral in a pod, or set KUBECONFIG"):
        await discovery_loops(Settings(**ON), None, "process")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    no_server = "{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {}}]}"
    for content in (None, "", "token: [secret", no_server):
        if content is not None:
            (tmp_path / "kubeconfig").write_text(content)
        with pytest.raises(CorralError, match="Check the file in KUBECONFIG") as raised:
            await discovery_loops(Settings(**ON), None, "process")
        assert "secret" not in str(raised.value)
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    with pytest.raises(StartupError, match="needs Corral's `kubernetes` extra"):
        await discovery_loops(Settings(**ON), None, "process")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--selector ''", "--selector is empty"),
        ("--prefill-selector role=p", "--prefill-selector needs --decode-selector"),
        ("--epd-disaggregation --prefill-selector role=p --decode-selector role=d", "needs --encode-selector"),
    ],
)
def test_start_up_stops_with_one_line(tmp_path, dead_cluster, cleanup, flags, words):
    refused = Process(
        [*CORRAL, "serve", "--port", 0, "--data-dir", tmp_path, "--service-discovery", *shlex.split(flags)]
    )
    cleanup.callback(refused.kill)
    assert refused.wait() == 1
    (line,) = refused.output.splitlines()
    assert words in line


def test_selectors_make_a_topology_whole_and_a_dead_cluster_does_not_stop_start_up(start_corral, dead_cluster):
    selectors = ("--prefill-selector", "app=a", "role=p", "--decode-selector", "app=a", "role=d")
    visitor = Visitor(start_corral("--service-discovery", "--pd-disaggregation", *selectors))
    wait_for(lambda: "Check the API server at https://127.0.0.1" in text(visitor.get("/ui")))
