"""The real SmolVLM, split over real workers."""

from functools import cache

import pytest

from tests.support.corral import NO_CHECKS, NO_PROBES, content, error
from tests.support.pictures import QUESTION, about, picture
from tests.support.reference import SMOLVLM
from tests.support.team import register, workers
from tests.support.waiting import wait_for
from tests.support.worker_admin import holdings, records, wait_idle

COLOURS = ("red", "blue", "green")


@cache
def reference(colour, question):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[picture(colour)], do_image_splitting=False, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    answer = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, length:]
    return processor.decode(answer, skip_special_tokens=True), length


def ask(corral, *colours, question=QUESTION):
    return corral.chat(SMOLVLM, messages=about(*colours, question=question), temperature=0, max_tokens=8)


def records_of(answer, members):
    for worker in members:
        wait_idle(worker.url)
    return [(worker, record) for worker in members for record in records(worker.url, answer.json()["id"])]


def check_topology(corral, encoders, prefills, decodes):
    register(corral, *encoders, *prefills, *decodes)
    corral.ok("PUT", f"/models/{SMOLVLM}", {"policy": "round_robin"})
    used = set()
    for colour in COLOURS:
        answer = ask(corral, colour)
        assert content(answer).strip(" .").lower() == colour
        legs = [records_of(answer, members) for members in (encoders, prefills, decodes)]
        used |= {worker for found in legs for worker, _ in found}
        [(_, encode)], [(_, prefill)], [(_, decode)] = legs
        assert {encode.outcome, prefill.outcome, decode.outcome} == {"completed"}
        assert encode.images_encoded + encode.embedding_cache_hits == 1
        assert prefill.computed_prompt_tokens > 0
        assert (prefill.images_encoded, decode.images_encoded, decode.computed_prompt_tokens) == (0, 0, 0)
        assert decode.bytes_received == prefill.bytes_sent > 0
        assert answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == prefill.cached_tokens
    assert used == {*encoders, *prefills, *decodes}


# One test, so that the six workers load once however the tests are dealt out.
@pytest.mark.timeout(900)
def test_smolvlm_in_every_topology(start_corral, in_background):
    with workers(SMOLVLM, encode=2, prefill=2, decode=2) as team:
        for counts in [(1, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 1)]:
            corral = start_corral(*NO_PROBES, *NO_CHECKS, folder=str(counts))
            check_topology(corral, *(members[:count] for members, count in zip(team.values(), counts, strict=True)))

        answer = ask(corral, "red", question="Describe this image.")
        assert (content(answer), answer.json()["usage"]["prompt_tokens"]) == reference("red", "Describe this image.")

        two = records_of(ask(corral, "red", "blue"), team["encode"])
        assert {worker for worker, _ in two} == set(team["encode"])

        corral.ok("PUT", f"/models/{SMOLVLM}", {})
        [(first, new)], [(second, repeated)] = (records_of(ask(corral, "yellow"), team["encode"]) for _ in range(2))
        assert (first, new.images_encoded) == (second, 1)
        assert (repeated.images_encoded, repeated.embedding_cache_hits) == (0, 1)

        # An encoder dies in the middle of its work, and the other takes over.
        asking = in_background(ask, corral, "purple")
        busy = wait_for(lambda: next((worker for worker in team["encode"] if holdings(worker.url).rooms), None))
        busy.kill()
        assert content(asking.result()).strip(" .").lower() == "purple"

        team["prefill"][0].kill()
        assert "The prefill worker failed" in error(ask(corral, "red"), 502)["message"]
        for worker in [*team["encode"], *team["decode"]]:
            if worker is not busy:
                wait_idle(worker.url)
