"""Real vLLM, started once: over HTTP, and over gRPC for plain text, with a reasoning parser, and for images."""

from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest

from tests.real_vllm.servers import VllmGrpc, VllmHttp, download, smollm, write_thinking_model
from tests.support.corral import NO_PROBES, Corral
from tests.support.reference import SMOLVLM


class Engines(NamedTuple):
    http: VllmHttp
    grpc: VllmGrpc
    thinker: VllmGrpc
    seer: VllmGrpc


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    plain, thinking = smollm(), write_thinking_model(tmp_path_factory.mktemp("thinking-model"))
    with ExitStack() as stack:
        engines = Engines(
            stack.enter_context(closing(VllmHttp(plain, "http"))),
            stack.enter_context(closing(VllmGrpc(plain, "grpc"))),
            stack.enter_context(closing(VllmGrpc(thinking, "thinker", "--reasoning-parser", "qwen3"))),
            stack.enter_context(closing(VllmGrpc(download(SMOLVLM), "seer", "--skip-mm-profiling"))),
        )
        for engine in engines:
            engine.wait_ready()
        yield engines


@pytest.fixture(scope="session")
def router(vllm, tmp_path_factory):
    """A control plane with all of them as its workers."""
    corral = Corral(tmp_path_factory.mktemp("corral"), *NO_PROBES)
    try:
        for accepted in [corral.post_worker(engine.url) for engine in vllm]:
            corral.finish(accepted)
        yield corral
    finally:
        corral.kill()
    assert "Traceback" not in corral.output, corral.output
