import http.client
import json

import pytest

from tests.support.corral import HELLO, MODEL, error
from tests.support.http_engine import begin_stream
from tests.support.waiting import wait_for


def test_an_empty_fleet_is_a_valid_state(corral):
    assert corral.get("/v1/models") == {"object": "list", "data": []}
    assert error(corral.chat(), 404)["code"] == "model_not_found"


def test_bad_requests_name_their_cause(start_corral, http_engine):
    corral, engine = start_corral("--max-payload-size", 100_000), http_engine()
    corral.add(engine.url)
    assert corral.openai().models.retrieve(MODEL).id == MODEL
    assert f"Models served: {MODEL}" in error(corral.chat("typo"), 404)["message"]
    for body, status, code in [
        (b"{", 400, "invalid_json"),
        (b'{"model": "\xff"}', 400, "invalid_json"),
        (b'{"x": ' + b"[" * 90_000, 400, "invalid_json"),
        (b"[]", 400, "invalid_value"),
        (b'{"model": 1}', 400, "invalid_value"),
        (b"{}", 400, "missing_required_parameter"),
        (b" " * 100_001, 413, "body_too_large"),
        (iter([b" " * 60_000] * 2), 413, "body_too_large"),
    ]:
        assert error(corral.request("POST", "/v1/chat/completions", data=body), status)["code"] == code
    assert "half of a character" in error(corral.chat(user="\ud83d"), 400)["message"]
    error(corral.request("GET", "/v1/chat/completions"), 405)
    assert error(corral.request("POST", "/v1/nothing"), 404)["code"] == "unknown_url"
    assert engine.requests == []


@pytest.mark.parametrize("moment", ["unstreamed", "before the first token", "mid-stream"])
def test_when_the_client_leaves_the_engine_stops_and_is_not_blamed(start_corral, any_engine, moment):
    corral, engine = start_corral("--cb-failure-threshold", 1), any_engine()
    worker_id = corral.add(engine.url)
    engine.gate.clear()
    if moment == "before the first token":
        stall_before_first_token(engine)

    connection = http.client.HTTPConnection("127.0.0.1", corral.port)
    body = {"model": MODEL, "messages": HELLO, "stream": moment != "unstreamed"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    wait_for(lambda: engine.running)
    assert corral.worker(worker_id)["load"] == 1
    if moment == "mid-stream":
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data:")
    connection.close()

    wait_for(lambda: engine.running == 0)
    corral.wait_worker(worker_id, load=0, requests_total=1, circuit="closed", status="ready")
    if engine.url.startswith("grpc"):
        wait_for(lambda: engine.aborted == [engine.requests[0].request_id])


def stall_before_first_token(engine):
    async def headers_only(request):
        response = await begin_stream(request)
        await engine.pass_gate()
        return response

    if engine.url.startswith("grpc"):
        engine.gate_after = 0
    else:
        engine.on_chat(headers_only)


def test_a_huge_model_name_is_refused_before_it_is_decoded(corral):
    assert error(corral.chat("m" * 70_000), 400)["param"] == "model"
