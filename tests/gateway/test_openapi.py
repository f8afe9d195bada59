"""The inference routes in the OpenAPI document, against a router that serves them."""

import jsonschema

from corral.gateway.apis import APIS
from tests.support.corral import HELLO, MODEL

BODIES = {
    "/v1/chat/completions": {"model": MODEL, "messages": HELLO},
    "/v1/completions": {"model": MODEL, "prompt": "Hello"},
    "/v1/responses": {"model": MODEL},
    "/v1/messages": {"model": MODEL, "messages": HELLO, "max_tokens": 4},
    "/v1/messages/count_tokens": {"model": MODEL, "messages": HELLO},
    "/v1/tokenize": {"prompt": "Hello"},
    "/v1/detokenize": {"tokens": [5]},
}


def test_the_document_says_what_the_router_requires_and_returns(start_corral, grpc_engine):
    import schemathesis  # not while tests are collected

    corral = start_corral()
    corral.add(grpc_engine().url)
    document = corral.get("/schema")
    schemathesis.openapi.from_dict(document, config=schemathesis.Config()).validate()
    paths = document["paths"]
    assert {*APIS, "/v1/models", "/workers", "/version"} <= paths.keys()
    names = [operation["operationId"] for operations in paths.values() for operation in operations.values()]
    assert len(names) == len(set(names))

    def check(value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})
        return schema

    for path, body in BODIES.items():
        operation = paths[path]["post"]
        assert check(body, operation["requestBody"])["required"] == sorted(body), path
        if path != "/v1/responses":  # which needs an input unless it follows a stored response
            check(corral.ok("POST", path, body), operation["responses"]["200"])
        for name in body:
            refused = corral.ok("POST", path, {field: body[field] for field in body.keys() - {name}}, status=400)
            check(refused, operation["responses"]["default"])
    chat = paths["/v1/chat/completions"]["post"]
    check(BODIES["/v1/chat/completions"] | {"stream_options": {"include_usage": True}}, chat["requestBody"])
    assert "text/event-stream" in chat["responses"]["200"]["content"]
    check(corral.get("/v1/models"), paths["/v1/models"]["get"]["responses"]["200"])

    router = start_corral("--only", "router").get("/schema")["paths"]
    assert "/v1/chat/completions" in router and "/workers" not in router
