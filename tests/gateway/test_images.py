"""Images on their way through a running router, to scripted engines."""

import base64
import itertools
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import grpc
import numpy as np
import pytest
from PIL import Image

from tests.prompts.vision import noise, part, qwen_files, saved, tiled_files, user
from tests.support.corral import NO_PROBES, Corral, content, error
from tests.support.grpc_engine import ANSWER, GrpcEngine
from tests.support.waiting import wait_for

FILE = saved(noise(64, 96))
_numbers = itertools.count()


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    limits = ("--max-images", 2, "--max-image-pixels", 10_000, "--max-image-bytes", 50_000)
    corral = Corral(tmp_path_factory.mktemp("corral"), *NO_PROBES, *limits)
    yield corral
    corral.kill()
    assert "Traceback" not in corral.output, corral.output


@pytest.fixture
def serve(router, tmp_path_factory, cleanup):
    def serve_(kind="tokenspeed", files=None, *, corral=router, model=None, vision=True):
        folder = tmp_path_factory.mktemp("model")
        for name, data in (files or qwen_files()).items():
            (folder / name).write_bytes(data)
        engine = GrpcEngine(folder, model or f"seer-{next(_numbers)}", kind=kind)
        cleanup.callback(engine.close)
        engine.supports_vision = vision
        worker = corral.add(engine.start().url, models=[{"id": engine.model, "tokenizer_path": str(folder)}])
        # A port may be handed out again, so the worker goes with its engine.
        cleanup.callback(lambda: corral.finish(corral.accept("DELETE", f"/workers/{worker}?force=true")))
        return engine

    return serve_


@pytest.fixture
def site(tmp_path, cleanup):
    """Serves FILE at `url`, and keeps each request's headers in `seen`."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.seen.append(self.headers)

    (tmp_path / "a.png").write_bytes(FILE)
    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)))
    server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/a.png"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    cleanup.callback(server.shutdown)
    return server


def block(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


@pytest.mark.parametrize("kind", ["tokenspeed", "sglang", "vllm", "trtllm"])
def test_each_engine_gets_an_image_in_its_own_form(router, serve, kind):
    engine = serve(kind)
    response = router.chat(engine.model, messages=[user("See", part(FILE))])
    assert content(response) == ANSWER
    [request], ids = engine.requests, list(engine.seen[0]["input_ids"])
    placeholder = engine.tokenizer.token_to_id("<|image_pad|>")
    if kind == "trtllm":
        assert (ids.count(placeholder), request.multimodal_input.image_data) == (1, [FILE])
        assert response.json()["usage"]["prompt_tokens"] == len(ids) + 5
        return
    inputs = request.mm_inputs.items[0] if kind == "tokenspeed" else request.mm_inputs
    pixels = inputs.encoder_input if kind == "tokenspeed" else inputs.pixel_values
    [span] = inputs.placeholders if kind == "tokenspeed" else inputs.mm_placeholders
    grid = inputs.model_specific_tensors["image_grid_thw"]
    assert np.frombuffer(grid.data if kind == "sglang" else grid.inline, "<i8").tolist() == [1, 6, 4]
    assert (pixels.shape, span.offset, span.length) == ([24, 1536], ids.index(placeholder), 6)
    assert (ids.count(placeholder), response.json()["usage"]["prompt_tokens"]) == (6, len(ids))


def test_a_models_cap_on_tiles_holds_for_auto_alone(router, serve):
    engine = serve(files=tiled_files())

    def tiles(**fields):
        assert router.chat(engine.model, messages=[user(part(FILE, **fields))]).ok
        [item] = engine.requests[-1].mm_inputs.items
        assert item.encoder_input.shape == [len(item.placeholders), 3, 32, 32]
        return len(item.placeholders)

    assert (tiles(), tiles(detail="low"), tiles(detail="high")) == (7, 1, 13)
    router.ok("PUT", f"/models/{engine.model}", {"max_image_tiles": 5})
    wait_for(lambda: tiles() == 5, "the cap")
    assert tiles(detail="high") == 13


def test_anthropics_client_sends_and_counts_images(router, serve):
    engine = serve()
    messages = anthropic.Anthropic(base_url=router.url, api_key="unused", max_retries=0).messages
    result = {"type": "tool_result", "tool_use_id": "t", "content": [block(saved(noise(64, 64)))]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "look", "input": {}}]}
    request = {"model": engine.model, "system": "Be brief", "messages": [user(block(FILE), "Q"), call, user(result)]}
    reply = messages.create(**request, max_tokens=99)
    assert reply.content[0].text == ANSWER
    assert [item.placeholders[0].length for item in engine.requests[0].mm_inputs.items] == [6, 4]
    assert messages.count_tokens(**request).input_tokens == reply.usage.input_tokens == len(engine.seen[0]["input_ids"])
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[1\] is corrupt"):
        messages.create(model=engine.model, messages=[user("Q", block(b"no"))], max_tokens=99)


def test_bad_images_are_refused_before_a_worker_is_asked(router, serve, site):
    engine = serve()
    for parts, code in [
        ([part(FILE[:200])], "invalid_image"),
        ([part(FILE)] * 3, "too_many_images"),
        ([part(saved(noise(101, 100, "1")))], "image_too_large"),
        ([part(FILE + bytes(50_000))], "image_too_large"),
        ([part(site.url)], "image_url_not_allowed"),
    ]:
        refusal = error(router.chat(engine.model, messages=[user("See", *parts)]), 400)
        assert (refusal["code"], refusal["param"]) == (code, f"messages[0].content[{len(parts)}]")
    assert engine.requests == site.seen == []
    assert router.chat(engine.model, messages=[user(part(FILE))]).ok


def test_an_image_for_a_text_model_is_refused_unless_an_http_worker_may_take_it(router, serve, http_engine, cleanup):
    engine, messages = serve(vision=False), [user(part(FILE))]
    assert "takes only text" in error(router.chat(engine.model, messages=messages), 400)["message"]
    worker = router.add(http_engine("generic", [engine.model]).url)
    cleanup.callback(lambda: router.finish(router.accept("DELETE", f"/workers/{worker}?force=true")))
    assert all(router.chat(engine.model, messages=messages).ok for _ in range(4))
    assert engine.requests == []


def test_a_retry_fetches_nothing_again_and_the_site_sees_no_credentials(start_corral, serve, site):
    corral = start_corral(*NO_PROBES, "--allow-private-image-urls", "--policy", "round_robin")
    failing, working = (serve(corral=corral, model="seer") for _ in range(2))
    failing.refusal = grpc.StatusCode.INTERNAL
    headers = {"Authorization": "Bearer secret", "Cookie": "secret=1", "X-Api-Key": "secret"}
    for _ in range(2):
        assert content(corral.chat("seer", headers, messages=[user(part(site.url))])) == ANSWER
    assert failing.requests
    assert len(working.requests) == len(site.seen) == 2
    assert not any("secret" in str(seen) for seen in site.seen)


def test_requests_that_wait_for_a_full_model_hold_no_image_slot(serve, start_corral, in_background):
    corral = start_corral("--max-image-requests", 2, "--queue-max-mb", 1)
    full, idle = serve(corral=corral), serve(corral=corral)
    corral.finish(corral.accept("PATCH", f"/workers/{corral.get('/workers')['workers'][0]['id']}", {"capacity": 1}))

    def ask(engine):
        return corral.chat(engine.model, messages=[user(part(FILE))])

    full.gate.clear()
    flood = [in_background(ask, full) for _ in range(4)]
    wait_for(lambda: [queue["standard"] for queue in corral.get("/queues")["queues"]] == [3])
    assert content(ask(idle))
    # The file is small, and its pixels are not.
    many = [part(saved(Image.new("RGB", (400, 400))))] * 6
    assert "1 MiB" in error(corral.chat(full.model, messages=[user(*many)]), 429)["message"]
    full.gate.set()
    assert all(content(answer.result()) for answer in flood)
