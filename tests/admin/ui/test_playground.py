"""Chatting in the playground."""

import io
import json

from PIL import Image
from playwright.sync_api import expect

from tests.support.corral import MODEL
from tests.support.http_engine import DONE, answering
from tests.support.waiting import wait_for


def stream_of(*events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + DONE.decode()
    return answering(200, body, content_type="text/event-stream")


def send(tab, text):
    tab.fill("Message", text)
    tab.press("Send")


def test_a_chat_with_a_real_worker_outlives_stop_and_back(unprobed, open_tab, real_worker):
    unprobed.add(real_worker.url)
    tab, picture = open_tab(unprobed), io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(picture, "PNG")
    log, attached = tab.page.get_by_role("log"), tab.page.get_by_role("list", name="Attached images").get_by_role("img")
    tab.allow_error("ERR_ABORTED")
    tab.page.goto("/ui/playground")
    tab.fill("Max tokens", "5")
    send(tab, "Hello")
    tab.sees("s in total")

    real_worker.hold()
    send(tab, "And then?")
    tab.press("Stop")
    expect(tab.field("Message")).to_have_value("And then?")
    tab.page.locator("#image-files").set_input_files(
        {"name": "red.png", "mimeType": "image/png", "buffer": picture.getvalue()}
    )
    expect(attached).to_have_count(1)
    real_worker.release()
    before = log.text_content()
    assert f"{MODEL} · Served by {real_worker.url}" in before

    tab.follow(real_worker.url)
    tab.sees_heading(real_worker.url)
    tab.page.go_back()
    expect(log).to_have_text(before)
    expect(tab.field("Message")).to_have_value("And then?")
    expect(tab.field("Max tokens")).to_have_value("5")
    expect(attached).to_have_accessible_name("red.png")


def test_the_model_never_changes_by_itself(corral, open_tab, http_engine):
    mine, other, tab = http_engine(), http_engine(models=["a-first"]), open_tab(corral)
    worker_id = corral.add(mine.url)
    tab.page.goto("/ui/playground")
    send(tab, "Hello")
    tab.sees("s in total")
    corral.add(other.url)
    expect(tab.field("Model").get_by_role("option")).to_have_count(2)
    expect(tab.field("Model")).to_have_value(MODEL)
    corral.finish(corral.accept("DELETE", f"/workers/{worker_id}"))
    tab.sees(f"{MODEL} (no worker)")
    send(tab, "Again")
    tab.sees("Failed: No worker serves")
    assert other.requests == []


def test_thoughts_are_shown_and_errors_of_any_shape(unprobed, open_tab, http_engine):
    engine, tab = http_engine(), open_tab(unprobed)
    unprobed.add(engine.url)
    engine.gate.clear()
    tab.allow_error("net::ERR")
    tab.page.goto("/ui/playground")
    send(tab, "Count")
    tab.sees("One")
    tab.press("Stop")
    wait_for(lambda: engine.cancelled)

    engine.on_chat(
        stream_of({"choices": [{"index": 0, "delta": {"reasoning": "Let me see"}, "finish_reason": "length"}]})
    )
    send(tab, "Think")
    tab.sees("Let me see")
    assert b'"assistant","content":"One"' in engine.requests[-1].body
    word = {"choices": [{"index": 0, "delta": {"reasoning": "So"}}]}
    for handler, words in [
        (answering(400, '{"error": {"message": "<b>too long</b>"}}'), "<b>too long</b>"),
        (answering(400, '{"object": "error", "message": "top level"}'), "top level"),
        (answering(422, '{"detail": [{"msg": "in a list"}]}'), "in a list"),
        (answering(400, "plain words"), "plain words"),
        (stream_of(word, {"error": "in the stream"}), "in the stream"),
    ]:
        engine.on_chat(handler)
        send(tab, "Again")
        expect(tab.page.locator(".turn .error").last).to_contain_text(words)
        expect(tab.field("Message")).to_have_value("Again")
    unprobed.kill()
    tab.press("Send")
    tab.sees("Failed: Corral did not answer")
