"""Corral starts and stops vLLM itself."""

import os

import psutil

from tests.real_vllm.servers import ENVIRONMENT, FLAGS, PYTHON, smollm
from tests.support.corral import content
from tests.support.deployments import is_alive, put
from tests.support.reference import greedy, user
from tests.support.waiting import wait_for


def test_the_preset_serves_and_leaves_no_process(start_corral, tmp_path):
    # The `vllm` program looks up its version by that name, and the CPU build is packaged under another.
    (metadata := tmp_path / "packages/vllm-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    paths = {"PATH": f"{PYTHON.parent}:{os.environ['PATH']}", "PYTHONPATH": metadata.parent}
    corral = start_corral("--local-engines", "vllm", env=ENVIRONMENT | paths)
    accepted = put(corral, {"engine": "vllm", "model": str(smollm()), "args": list(map(str, FLAGS))})
    wait_for(lambda: corral.job(accepted)["finished_at"], lambda: f"vLLM to start: {corral.get('/deployments')}", 480)
    corral.finish(accepted)
    question = "What is the capital of France?"
    assert (
        content(corral.chat("chat", messages=user(question), temperature=0, max_tokens=12)) == greedy(question, 12)[0]
    )
    (replica,) = corral.get("/deployments/chat")["replicas"]
    assert corral.worker(replica["worker_id"])["runtime_type"] == "vllm"
    processes = [replica["pid"], *(one.pid for one in psutil.Process(replica["pid"]).children(recursive=True))]
    corral.finish(corral.accept("DELETE", "/deployments/chat"))
    wait_for(lambda: not any(map(is_alive, processes)))
