"""Each request goes to vLLM's own HTTP server and, through Corral, to vLLM over gRPC. The answers must be equal."""

import json

import pytest
import requests

from tests.real_vllm.servers import CONTEXT_LENGTH
from tests.support.reference import user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FRANCE = "The capital of France is"
QUESTION = user("What is the capital of France?")
#: SmolLM2's tokens for ".", " Paris", and the digits 1, 2 and 3.
STOP, PARIS, DIGITS = 30, 7042, [33, 34, 35]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "No idea"}}
HOT = {"temperature": 1.2, "seed": 7}


def chat(**fields):
    return CHAT, {"messages": QUESTION, "temperature": 0, "max_tokens": 10} | fields


def completion(**fields):
    return COMPLETIONS, {"prompt": FRANCE, "temperature": 0, "max_tokens": 6} | fields


CASES = {
    "chat": chat(),
    "chat cut short": chat(max_tokens=None, max_completion_tokens=3),
    "history": chat(
        messages=[
            {"role": "system", "content": "Be brief."},
            *QUESTION,
            {"role": "assistant", "content": "Paris."},
            *user([{"type": "text", "text": "And of"}, {"type": "text", "text": "Italy?"}]),
        ]
    ),
    "continued message": chat(
        messages=[*QUESTION, {"role": "assistant", "content": "It is"}],
        continue_final_message=True,
        add_generation_prompt=False,
    ),
    "chat logprobs": chat(max_tokens=4, logprobs=True, top_logprobs=3),
    "default length": completion(max_tokens=None, ignore_eos=True),
    "token prompt": completion(prompt=[504, 3575, 282]),
    "batch": completion(prompt=[FRANCE, "Once upon"]),
    "echo": completion(echo=True),
    "stop string": chat(stop=["never", "of Fr"]),
    "stop string kept": chat(stop="of Fr", include_stop_str_in_output=True),
    "stop token": chat(stop_token_ids=[STOP]),
    "min_tokens": chat(min_tokens=10, max_tokens=12),
    "ignore_eos": chat(ignore_eos=True, max_tokens=12),
    "special tokens": chat(ignore_eos=True, max_tokens=12, skip_special_tokens=False),
    "seed": completion(**HOT),
    "negative seed": completion(**HOT | {"seed": -5}),
    "choices": completion(**HOT, n=3),
    "top_k": completion(**HOT, top_k=3),
    "top_p and min_p": completion(**HOT, top_p=0.8, min_p=0.1),
    "penalties": completion(prompt="a a a a", frequency_penalty=1.5, presence_penalty=1, repetition_penalty=1.3),
    "logit_bias": completion(logit_bias={PARIS: -100}),
    "bad_words": completion(bad_words=["Paris", "the"]),
    "allowed tokens": completion(allowed_token_ids=DIGITS),
    "allowed tokens, sampled": completion(**HOT, allowed_token_ids=DIGITS, logit_bias={DIGITS[2]: 1, PARIS: 100}),
    "cut character": completion(prompt="😀😀😀😀", max_tokens=5),  # each takes three tokens
    "logprobs": completion(max_tokens=3, logprobs=2),
    "logprobs of an unlikely token": completion(max_tokens=2, logprobs=2, logit_bias={DIGITS[0]: 100}),
    "scored prompt": completion(prompt="My cat sings", echo=True, logprobs=1, max_tokens=1),
    "json_object": chat(response_format={"type": "json_object"}),
    "json_schema": chat(
        max_tokens=20, response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    ),
    "structured json": chat(max_tokens=20, structured_outputs={"json": CITY}),
    "structured json_object": completion(structured_outputs={"json_object": True}),
    "structured regex": completion(structured_outputs={"regex": "(yes|no)"}),
    "structured choice": completion(max_tokens=20, structured_outputs={"choice": ["é (a|b)?\n[1.5]$^-", "{東京}*\\+"]}),
    "structured grammar": completion(structured_outputs={"grammar": 'root ::= " Lyon" | " Nice"'}),
    "structural tag": chat(structured_outputs={"structural_tag": json.dumps(TAG)}),
}


def ask_both(vllm, router, path, body, in_background):
    body = {name: value for name, value in body.items() if value is not None}
    theirs = in_background(requests.post, vllm.http.url + path, json=body | {"model": vllm.http.model}, timeout=120)
    ours = router.request("POST", path, body | {"model": vllm.grpc.model})
    return theirs.result(), ours


def outcome(response):
    """What a client reads, from a whole response or a stream."""
    assert response.status_code == 200, response.text
    if response.headers["content-type"].startswith("text/event-stream"):
        lines = [line.removeprefix(b"data: ") for line in response.content.splitlines() if line]
        events = [json.loads(line) for line in lines if line != b"[DONE]"]
    else:
        events = [response.json()]
    found = {name: events[-1]["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    for choice in (choice for event in events for choice in event["choices"]):
        index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
        found[index, "text"] = found.get((index, "text"), "") + (choice.get("text") or message.get("content") or "")
        found[index, "finish_reason"] = choice.get("finish_reason") or found.get((index, "finish_reason"))
        for token, value, alternatives in logprob_rows(choice.get("logprobs") or {}):
            place = found[index, "logprobs"] = found.get((index, "logprobs"), 0) + 1
            found[index, place, token] = value
            found |= {(index, place, "top", other): score for other, score in (alternatives or {}).items()}
    return found


def logprob_rows(logprobs):
    if "tokens" in logprobs:
        return zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return [
        (entry["token"], entry["logprob"], {other["token"]: other["logprob"] for other in entry["top_logprobs"]})
        for entry in logprobs.get("content") or ()
    ]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", CASES)
def test_the_answers_are_equal(vllm, router, in_background, name, stream):
    path, body = CASES[name]
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    theirs, ours = ask_both(vllm, router, path, body | streaming, in_background)
    assert outcome(ours) == pytest.approx(outcome(theirs), abs=1e-3)


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("case", [chat, completion])
def test_prompt_logprobs_are_equal(vllm, router, in_background, case, count):
    def read(response):
        assert outcome(response) == outcome(theirs)
        first, *rows = response.json().get("prompt_logprobs") or response.json()["choices"][0]["prompt_logprobs"]
        found = {"first": first}
        for place, row in enumerate(rows):
            for token, entry in row.items():
                # The protocol has no rank for a token outside the alternatives.
                rank = entry["rank"] if (entry["rank"] or count + 1) <= count else None
                found[place, token, entry["decoded_token"], rank] = entry["logprob"]
        return found

    theirs, ours = ask_both(vllm, router, *case(max_tokens=1, prompt_logprobs=count), in_background)
    assert len(read(ours)) > 4 and read(ours) == pytest.approx(read(theirs), abs=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": CONTEXT_LENGTH + 1},
        {"temperature": 3},
        {"prompt": [STOP] * CONTEXT_LENGTH},
        {"prompt": [10**6]},
        {"min_tokens": 7},
        {"logit_bias": {10**6: 1}},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [10**6]},
        {"prompt_logprobs": 1, "stream": True},
        {"structured_outputs": {}},
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"grammar": "root ::= missing"}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    ],
    ids=lambda fields: str(fields)[:60],
)
def test_both_refuse(vllm, router, in_background, fields):
    theirs, ours = ask_both(vllm, router, *completion(**fields), in_background)
    assert (theirs.status_code, ours.status_code) == (400, 400), (theirs.text, ours.text)
