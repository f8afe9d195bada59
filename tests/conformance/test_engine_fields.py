"""No field that changes the result is dropped, whatever the engine and its launch flags."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tests.conformance.conftest import Served, register
from tests.conformance.test_generating import ids
from tests.support.corral import HELLO, error
from tests.support.grpc_engine.base import VERSION
from tests.support.grpc_engine.script import logprob
from tests.support.http_engine import answering
from tests.support.processes import WorkerProcess
from tests.support.reference import user

TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def thinking_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("thinking") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", " a"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def complete(served, prompt="Once", **fields):
    return served.post("/v1/completions", prompt=prompt, **fields)


def refusal(response):
    found = error(response, 400)
    return found["code"], found["param"]


# Reasoning parsers in the engine


@pytest.mark.parametrize(("ending", "added"), [("", EMPTY_THOUGHT), ("<think>", "\n</think>\n\n"), (EMPTY_THOUGHT, "")])
def test_a_chat_ends_its_thought_for_a_vllm_that_waits_for_that(serve, thinking_model, ending, added):
    template = "{{ messages[-1].content }}!" + ending + "{{ '' }}"
    served = serve("vllm", folder=thinking_model, chat_template=template, settings={"reasoning_parser": "qwen3"})
    served.engine.answer = "{}"
    for fields in ({"regex": "{}"}, {"json_schema": {}}, {"tools": TOOLS, "tool_choice": TOOLS[0]}):
        message = served.chat(extra_body=fields).choices[0].message
        assert served.seen["constraint"] and served.prompt.endswith(f"!{ending}{added}")
        assert (message.content or message.tool_calls[0].function.arguments) == "{}"


def test_a_constraint_that_vllm_would_ignore_is_refused(serve, thinking_model):
    served = serve("vllm", folder=thinking_model, settings={"reasoning_parser": "qwen3"})
    for prompt in ("Once", "<think>a", "</think><|im_start|>a", ["</think>", "Once"]):
        assert refusal(complete(served, prompt, regex="a")) == ("unsupported_parameter", "regex")
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "a"}], "continue_final_message": True}
    assert refusal(served.post("/v1/chat/completions", regex="a", **begun)) == ("unsupported_parameter", "regex")
    without_tags = serve("vllm", settings={"reasoning_parser": "qwen3"})
    response = without_tags.post("/v1/chat/completions", messages=HELLO, tools=TOOLS, tool_choice="required")
    assert refusal(response) == ("unsupported_parameter", "tool_choice")
    assert served.engine.seen == without_tags.engine.seen == []

    assert complete(served, "<think>a</think>b", regex="a").ok and served.seen["constraint"] == ("regex", "a")
    able = serve("sglang", folder=thinking_model, model=served.model)
    assert all(complete(served, regex="a").ok for _ in range(3)) and len(able.engine.seen) == 3


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("vllm", {}),
        ("vllm", {"reasoning_parser": "openai_gptoss"}),
        # It waits only in a request that has `require_reasoning`.
        ("sglang", {"launch": {"reasoning_parser": "qwen3", "constrained_decoding_start": "after_reasoning"}}),
        ("tokenspeed", {"launch": {"reasoning_parser": "qwen3"}}),
    ],
)
def test_an_engine_that_does_not_wait_gets_the_prompt_as_it_is(serve, thinking_model, kind, settings):
    served = serve(kind, folder=thinking_model, settings=settings)
    served.chat(extra_body={"regex": "a"})
    assert "think" not in served.prompt
    assert complete(served, regex="a").ok and served.seen["constraint"] == ("regex", "a")


def test_a_tokenspeed_with_a_reasoning_parser_gets_a_schema_as_a_structural_tag(serve):
    served = serve(settings={"launch": {"reasoning_parser": "qwen3"}})
    served.chat(response_format={"type": "json_object"})
    kind, text = served.seen["constraint"]
    schema = {"type": "json_schema", "json_schema": {"type": "object"}}
    assert (kind, json.loads(text)) == ("structural_tag", {"type": "structural_tag", "format": schema})


# Logprobs


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_the_likeliest_tokens_are_listed_when_another_was_chosen(serve, kind):
    served = serve(kind, settings={"answer": "x", "likelier_tokens": 3})
    found = served.complete("mn", echo=True, logprobs=1).choices[0].logprobs
    assert [row and list(row) for row in found.top_logprobs] == [None, ["k", "n"], ["u", "x"]]
    for count, expected in [(2, "uv"), (4, "uvwx")]:
        (entry,) = served.chat(logprobs=True, top_logprobs=count).choices[0].logprobs.content
        assert [other.token for other in entry.top_logprobs] == list(expected)
    assert len(served.chat(logprobs=True, top_logprobs=20).choices[0].logprobs.content[0].top_logprobs) == 20


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_prompt_logprobs_have_a_count_of_their_own(serve, kind):
    served = serve(kind, settings={"answer": "x"}, chat_template="{{ messages[0].content }}")
    b, c = ids(served, "bc")
    scored = {str(b): {"logprob": logprob(b), "rank": 1, "decoded_token": "b"}}
    second = {str(c): {"logprob": logprob(b) - 1, "rank": 2, "decoded_token": "c"}}

    (choice,) = complete(served, "ab", prompt_logprobs=2).json()["choices"]
    assert (choice["text"], choice["logprobs"], choice["prompt_logprobs"]) == ("x", None, [None, scored | second])
    (choice,) = complete(served, "ab", prompt_logprobs=2, logprobs=1).json()["choices"]
    assert (choice["logprobs"]["tokens"], list(choice["logprobs"]["top_logprobs"][0])) == (["x"], ["x"])

    answer = served.chat(user("ab"), logprobs=True, top_logprobs=3, extra_body={"prompt_logprobs": 1})
    assert answer.prompt_logprobs == [None, scored] and len(answer.choices[0].logprobs.content[0].top_logprobs) == 3
    assert served.chat(extra_body={"prompt_logprobs": 0}).choices[0].logprobs is None
    assert error(complete(served, prompt_logprobs=1, stream=True), 400)["param"] == "prompt_logprobs"


# Masks and structured outputs


def test_bad_words_are_banned_with_and_without_a_space(serve, thinking_model):
    served = serve(folder=thinking_model)
    a, spaced, b, c = (ids(served, text)[0] for text in ("a", " a", "b", "c"))
    assert complete(served, bad_words=["a", " b"], logit_bias={a: 100, c: 1}).ok
    assert served.seen["logit_bias"] == {a: -10_000, spaced: -10_000, b: -10_000, c: 1}


def test_allowed_tokens_are_lifted_above_all_others(serve):
    served = serve("vllm")
    a, b, c, d = ids(served, "abcd")
    fields = {"allowed_token_ids": [a, b, c], "bad_words": ["c"], "logit_bias": {b: -1, d: 100}}
    assert complete(served, **fields).ok and served.seen["logit_bias"] == {a: 256, b: 255}
    assert complete(served, **fields, temperature=2).ok and served.seen["logit_bias"] == {a: 512, b: 511}


def test_the_own_worker_keeps_to_the_masks(shared_corral, tiny_model, cleanup):
    worker = WorkerProcess(tiny_model)
    cleanup.callback(worker.kill)
    register(shared_corral, cleanup, worker.url, models=[{"id": "own"}])
    allowed = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).encode("abc").ids
    fields = {"allowed_token_ids": allowed, "bad_words": ["b"], "temperature": 50, "seed": 1, "max_tokens": 40}
    assert set(complete(Served(shared_corral, "own"), **fields).json()["choices"][0]["text"]) == {"a", "c"}


def test_structured_outputs_reach_the_engine(serve):
    served = serve("vllm")
    for given, expected in [
        ({"json": {"type": "array"}}, ("json_schema", '{"type":"array"}')),
        ({"json": '{"type": "array"}', "disable_any_whitespace": False}, ("json_schema", '{"type":"array"}')),
        ({"json_object": True}, ("json_schema", '{"type":"object"}')),
        ({"regex": "a+"}, ("regex", "a+")),
        ({"choice": ["a b", "1+1\n"]}, ("regex", r"(a b|1\+1\n)")),
        ({"grammar": 'root ::= "a"'}, ("ebnf", 'root ::= "a"')),
    ]:
        served.chat(extra_body={"structured_outputs": given})
        assert served.seen["constraint"] == expected


def test_a_structural_tag_reaches_every_engine_that_has_grammars(scripted):
    response = complete(scripted, structured_outputs={"structural_tag": "{}"})
    if scripted.kind == "mlx":
        assert refusal(response) == ("unsupported_parameter", "structured_outputs")
    else:
        assert scripted.seen["constraint"] == ("structural_tag", "{}")


def test_what_cannot_be_served_is_refused_by_name(serve):
    served = serve("trtllm")
    for fields, param in [
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"allowed_token_ids": [5]}, "allowed_token_ids"),
    ]:
        assert refusal(complete(served, **fields)) == ("unsupported_parameter", param)
    served = serve("vllm")
    for fields, param in [
        ({"bad_words": ["two tokens"]}, "bad_words"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"bad_words": ["a"] * 129}, "bad_words"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [5] * 1025}, "allowed_token_ids"),
        ({"allowed_token_ids": [259]}, "allowed_token_ids"),
        ({"allowed_token_ids": ids(served, "a"), "bad_words": ["a"]}, "allowed_token_ids"),
        ({"allowed_token_ids": [5], "repetition_penalty": 1.1}, "allowed_token_ids"),
        ({"allowed_token_ids": [5], "regex": "a"}, "allowed_token_ids"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "regex": "a"}, "structured_outputs"),
        ({"structured_outputs": {"json": {}, "whitespace_pattern": ""}}, "structured_outputs.whitespace_pattern"),
        ({"return_token_ids": True}, "return_token_ids"),
        ({"extra_key": "a"}, "extra_key"),
        ({"grammar": "a"}, "grammar"),
    ]:
        assert error(complete(served, **fields), 400)["param"] == param
    assert served.engine.seen == []
    assert complete(served, bad_words=[], return_token_ids=False, cache_salt=None, vllm_xargs={}).ok


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/completions", {"prompt": "Once"}),
        ("/generate", {"text": "Once"}),
        ("/v1/responses", {"input": "Once", "store": False}),
    ],
)
def test_a_cache_salt_is_refused_or_goes_to_an_http_worker(serve, serve_http, path, body):
    served = serve("vllm")
    assert refusal(served.post(path, cache_salt="tenant", **body)) == ("unsupported_parameter", "cache_salt")
    able = serve_http("vllm", model=served.model)
    able.engine.routes[path] = answering(200, "{}", content_type="application/json")
    assert all(served.post(path, cache_salt="tenant", **body).ok for _ in range(3)) and served.engine.seen == []


# Others


def test_a_seed_of_minus_one_is_no_seed(scripted):
    scripted.chat(seed=-1, n=2)
    scripted.post("/generate", text="Once", sampling_params={"sampling_seed": -1})
    assert [seen["seed"] for seen in scripted.engine.seen] == [None] * 3


def test_reasoning_can_be_left_out(serve, thinking_model):
    served = serve(folder=thinking_model, settings={"answer": "<think>Hm.</think>Yes"})
    for is_included, expected in [(True, "Hm."), (False, None)]:
        for answer in served.both_chats(extra_body={"include_reasoning": is_included}):
            message = answer.choices[0].message
            assert (getattr(message, "reasoning_content", None), message.content) == (expected, "Yes")


def test_an_answer_that_is_cut_inside_a_character_ends_before_it(serve, thinking_model):
    served = serve(folder=thinking_model)
    for text, max_tokens, expected in [
        ("a東", 2, (None, "a")),
        ("a東", 3, (None, "a")),
        ("a東", 4, (None, "a東")),
        ("a\ufffd", 4, (None, "a\ufffd")),
        ("<think>a東", 3, ("a", "")),
    ]:
        served.engine.answer = text
        for answer in served.both_chats(max_tokens=max_tokens):
            message = answer.choices[0].message
            assert (getattr(message, "reasoning_content", None), message.content) == expected
    served.engine.answer = ids(served, "a東")[:-1]
    assert served.complete().choices[0].text == "a"


@pytest.mark.parametrize(("kind", "longest"), [("sglang", 99), ("tokenspeed", 100)])
def test_a_prompt_must_fit_the_engines_own_limit(serve, kind, longest):
    served = serve(kind, settings={"max_input_length": 100})
    assert complete(served, "a" * longest, max_tokens=200).ok
    found = error(complete(served, "a" * (longest + 1)), 400)
    assert found["code"] == "context_length_exceeded" and f"at most {longest}" in found["message"]
    assert len(served.engine.seen) == 1


def test_vllm_tells_its_version(serve):
    (worker,) = serve("vllm").corral.get("/workers")["workers"]
    assert worker["engine_version"] == VERSION


def test_a_flush_that_vllm_declines_is_a_failure(serve_http):
    served = serve_http("vllm")
    for is_done, status in [(False, 206), (True, 200)]:
        served.engine.routes["/reset_prefix_cache"] = answering(200, json.dumps({"success": is_done}))
        assert served.corral.ok("POST", "/flush_cache", status=status)["workers_flushed"] == is_done


def test_an_earlier_refusal_reaches_the_model_and_a_function_call_is_refused(serve):
    served = serve()
    served.chat([*HELLO, {"role": "assistant", "refusal": "I cannot."}, *HELLO])
    assert "I cannot." in served.prompt
    old_style = [*HELLO, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}]
    assert refusal(served.post("/v1/chat/completions", messages=old_style))[1] == "messages[1].function_call"
