"""Deployments of Corral's own worker and of llama.cpp."""

import json
import os
import re
import signal

from tests.engines.gguf_model import write_gguf
from tests.support.corral import content
from tests.support.deployments import chatting, deploy, pids, put, wait_deployment
from tests.support.pictures import about
from tests.support.programs import require_program
from tests.support.waiting import wait_for

SMALL = ["--threads", "1", "--cache-mb", "64"]
GREEDY = {"model": "chat", "max_tokens": 4, "temperature": 0}


def test_a_death_and_a_bad_revision_cost_no_request(start_corral, tiny_model):
    corral = start_corral("--local-engines", "corral")
    spec = {"engine": "corral", "model": str(tiny_model), "args": SMALL, "rollout": {"canary": {"percent": 50}}}
    old = deploy(corral, spec)
    # The check's prompt fits its context, and this one does not.
    request = GREEDY | {"messages": [{"role": "user", "content": "A long story. " * 12}]}
    expected = content(corral.chat(**request))
    with chatting(corral, pause_secs=0.1, **request) as answers:
        job = corral.finish(put(corral, spec | {"args": [*SMALL, "--context-length", "96"]}), "failed")
        assert re.search(r"watch_canary: .* it failed \d+ of", job["error"])
        os.kill(*pids(old), signal.SIGKILL)
        wait_deployment(corral, status="ready", revision=1, condition=lambda info: pids(info) != pids(old))
        answers.wait_for_more(expected)
    assert answers.keys() == {expected}


def test_roles_scale_apart_and_revisions_never_pair(start_corral, tiny_vision_model):
    corral = start_corral("--local-engines", "corral", "--log-level", "info", "--log-format", "json")
    spec = {
        "engine": "corral",
        "model": str(tiny_vision_model),
        "args": SMALL[:2],
        "rollout": {"canary": {"secs": 1, "percent": 50}},
    }
    old = deploy(corral, spec | {"roles": {"encode": {}, "prefill": {}, "decode": {}}})
    request = GREEDY | {"messages": about("red")}
    expected = content(corral.chat(**request))
    with chatting(corral, pause_secs=0.1, **request) as answers:
        roles = {"encode": {"replicas": 2}, "prefill": {"args": ["--language-only"]}, "decode": {}}
        new = deploy(corral, spec | {"roles": roles})
        answers.wait_for_more(expected)
    assert answers.keys() == {expected}
    assert {role: one["ready"] for role, one in new["roles"].items()} == {"encode": 2, "prefill": 1, "decode": 1}
    revision_of = {one["url"]: one["revision"] for info in (old, new) for one in info["replicas"]}
    lines = [json.loads(line) for line in corral.output.splitlines() if line.startswith("{")]
    served_by = [
        [revision_of[url] for url in re.findall(r"grpc://[\d.:]+", json.dumps(line))]
        for line in lines
        if "tries" in line
    ]
    assert {tuple(revisions) for revisions in served_by} == {(1, 1, 1), (2, 2, 2)}
    corral.finish(corral.accept("POST", "/deployments/chat/scale", {"role": "encode", "replicas": 1}))
    assert content(corral.chat(**request)) == expected
    wait_for(
        lambda: any(one["work"] for one in corral.get("/deployments/chat/load")["load"] if one["role"] == "encode")
    )


def test_llama_cpp(start_corral, tiny_model, tmp_path):
    require_program("llama-server", "install llama.cpp, for example from conda-forge")
    corral, model = start_corral("--local-engines", "llamacpp"), str(write_gguf(tiny_model, tmp_path / "tiny.gguf"))
    spec = {"engine": "llamacpp", "model": model, "args": ["--ctx-size", "256", "--parallel", "1", "--threads", "1"]}
    (replica,) = deploy(corral, spec)["replicas"]
    assert corral.worker(replica["worker_id"])["runtime_type"] == "llamacpp"
    assert content(corral.chat(model, grammar='root ::= "Hello there"')) == "Hello there"
    job = corral.finish(put(corral, spec | {"model": str(tmp_path / "typo.gguf")}), "failed")
    assert "typo.gguf" in job["error"]
    assert corral.get("/deployments/chat")["replicas"] == [replica]
