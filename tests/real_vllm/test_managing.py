"""Registering, flushing and aborting, and the fields that only vLLM's HTTP server takes."""

import pytest
import requests

from corral.gateway.apis.chat import ChatRequest
from corral.gateway.apis.completions import CompletionRequest
from corral.gateway.apis.openai import OPENAI_REFUSALS
from tests.real_vllm.servers import BLOCK_SIZE, CONTEXT_LENGTH
from tests.support.corral import error
from tests.support.waiting import wait_for

PROTOCOLS = ["http", "grpc"]
#: vLLM's fields that change no answer, or only do together with one that is refused.
IGNORED = {
    *("model", "user", "priority", "request_id", "session_id", "stream_interval", "spaces_between_special_tokens"),
    *("truncation_side", "routed_experts_prompt_start", "return_token_offsets", "mm_payload", "return_mm_kwargs"),
}


def complete(router, model, **fields):
    body = {"model": model, "prompt": list(range(100, 101 + 2 * BLOCK_SIZE)), "max_tokens": 1, **fields}
    return router.request("POST", "/v1/completions", body, stream=bool(fields.get("stream")))


def cached_tokens(response):
    assert response.status_code == 200, response.text
    return (response.json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def running(router, model):
    (load,) = router.get(f"/get_loads?model={model}")["loads"]
    return load["num_running_reqs"]


def test_each_is_detected_with_its_version_and_context(vllm, router):
    version = requests.get(f"{vllm.http.url}/version", timeout=60).json()["version"]
    workers = router.get("/workers")["workers"]
    found = [(w["runtime_type"], w["engine_version"], w["models"][0]["context_length"]) for w in workers]
    assert found == [("vllm", version, CONTEXT_LENGTH)] * len(vllm)


@pytest.mark.parametrize("model", PROTOCOLS)
def test_a_flush_empties_the_cache(router, model):
    complete(router, model)
    assert cached_tokens(complete(router, model)) == 2 * BLOCK_SIZE
    router.ok("POST", f"/flush_cache?model={model}")
    assert cached_tokens(complete(router, model)) == 0


@pytest.mark.parametrize("model", PROTOCOLS)
def test_a_flush_fails_under_a_request_and_works_once_its_client_has_left(router, model):
    with complete(router, model, max_tokens=900, ignore_eos=True, stream=True):
        wait_for(lambda: running(router, model))
        assert router.ok("POST", f"/flush_cache?model={model}", status=206)["workers_flushed"] == 0
    # Sooner than it could make all those tokens.
    wait_for(lambda: router.request("POST", f"/flush_cache?model={model}").status_code == 200, timeout=15)


def test_a_cache_salt_keeps_tenants_apart_or_is_refused(router):
    found = [cached_tokens(complete(router, "http", cache_salt=salt)) for salt in ("a", "a", "b")]
    assert found == [0, 2 * BLOCK_SIZE, 0]
    assert error(complete(router, "grpc", cache_salt="a"), 400)["param"] == "cache_salt"


def test_a_seed_of_minus_one_is_no_seed(router):
    answers = [complete(router, "grpc", seed=-1, temperature=2, max_tokens=8).json() for _ in range(2)]
    assert answers[0]["choices"][0]["text"] != answers[1]["choices"][0]["text"]


def test_every_field_of_vllms_own_server_is_served_refused_or_known_to_change_nothing(vllm, router):
    schemas = requests.get(f"{vllm.http.url}/openapi.json", timeout=60).json()["components"]["schemas"]
    for name, ours in [("ChatCompletionRequest", ChatRequest), ("CompletionRequest", CompletionRequest)]:
        others = schemas[name]["properties"].keys() - {*ours.__struct_fields__, *OPENAI_REFUSALS, *IGNORED}
        assert others == ({"echo", "add_special_tokens"} if ours is ChatRequest else set())
    for field in ("echo", "add_special_tokens"):
        assert error(router.chat("grpc", **{field: True}), 400)["param"] == field
