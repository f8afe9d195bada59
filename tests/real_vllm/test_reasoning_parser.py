"""With --reasoning-parser, vLLM applies a grammar only once a thought has ended."""

import json

import pytest

from tests.real_vllm.test_same_answers import CITY, FRANCE, QUESTION
from tests.support.corral import content, error

TOOLS = [{"type": "function", "function": {"name": "visit", "parameters": CITY}}]
CITIES = [{"city": "Paris"}, {"city": "Rome"}]


def chat(router, **fields):
    return router.chat("thinker", messages=QUESTION, temperature=0, max_tokens=60, **fields)


def complete(router, prompt):
    body = {"model": "thinker", "prompt": prompt, "regex": "(yes|no)", "temperature": 0}
    return router.request("POST", "/v1/completions", body)


def test_a_chat_keeps_to_its_regex_and_its_schema(router):
    assert content(chat(router, regex="(yes|no)")) in ("yes", "no")
    assert json.loads(content(chat(router, json_schema=CITY))) in CITIES


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "visit"}}], ids=str)
def test_a_forced_tool_is_called(router, choice):
    response = chat(router, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    (call,) = response.json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "visit" and json.loads(call["function"]["arguments"]) in CITIES


def test_a_prompt_is_constrained_after_a_thought_and_refused_without_one(router):
    assert complete(router, f"<think>Hm.</think>{FRANCE}").json()["choices"][0]["text"] in ("yes", "no")
    for prompt in (FRANCE, f"<think>{FRANCE}", f"<think>Hm.</think><|im_end|><|im_start|>{FRANCE}"):
        refusal = error(complete(router, prompt), 400)
        assert (refusal["code"], refusal["param"]) == ("unsupported_parameter", "regex")
