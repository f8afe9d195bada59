"""Chat and completions: what a client gets must not depend on the engine."""

import shutil

import grpc
import openai
import pytest

from tests.support.corral import error
from tests.support.grpc_engine import ANSWER, EOS
from tests.support.grpc_engine.script import logprob
from tests.support.waiting import wait_for

PROMPT_TOKENS = 24
ANSWER_TOKENS = len(ANSWER.encode())


def ending(choice):
    return choice.finish_reason, choice.matched_stop


def ids(served, text):
    return served.engine.tokenizer.encode(text).ids


@pytest.mark.parametrize("chunk_size", [1, 7])
def test_an_answer_with_its_ending_and_usage(scripted, chunk_size):
    scripted.engine.chunk_size, scripted.engine.cached_tokens = chunk_size, 16
    for answer in scripted.both_chats():
        (choice,), usage = answer.choices, answer.usage
        assert (choice.message.content, *ending(choice)) == (ANSWER, "stop", EOS)
        assert (usage.prompt_tokens, usage.completion_tokens) == (PROMPT_TOKENS, ANSWER_TOKENS + 1)
        assert usage.prompt_tokens_details.cached_tokens == (0 if scripted.kind == "mlx" else 16)
    for answer in scripted.both_chats(max_tokens=4):
        assert (answer.choices[0].message.content, *ending(answer.choices[0])) == ("Grü", "length", None)
        assert answer.usage.completion_tokens == 4
    for answer in scripted.both_chats(max_tokens=ANSWER_TOKENS + 1):
        assert ending(answer.choices[0]) == ("stop", EOS)
    assert scripted.engine.aborted == []


def test_a_stop_string_is_trimmed_and_stops_the_engine(scripted):
    engine = scripted.engine
    engine.gate_after = len("Grüße aus 東京,".encode())
    engine.gate.clear()
    for answer in scripted.both_chats(stop=["never", "京,"]):
        assert (answer.choices[0].message.content, *ending(answer.choices[0])) == ("Grüße aus 東", "stop", "京,")
        assert answer.usage.completion_tokens == engine.gate_after
    wait_for(lambda: sorted(engine.aborted) == sorted(s["request_id"] for s in engine.seen) and not engine.running)
    kept = scripted.chat(stop="京,", extra_body={"include_stop_str_in_output": True})
    assert kept.choices[0].message.content == "Grüße aus 東京,"


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_stop_token_is_trimmed_and_named(scripted, ignore_eos):
    (comma,) = ids(scripted, ",")
    for answer in scripted.both_chats(extra_body={"stop_token_ids": [comma], "ignore_eos": ignore_eos}):
        assert (answer.choices[0].message.content, *ending(answer.choices[0])) == ("Grüße aus 東京", "stop", comma)
        assert answer.usage.completion_tokens == len("Grüße aus 東京,".encode())


def test_ignore_eos_runs_to_the_limit(scripted):
    scripted.engine.answer = "ab"
    choice = scripted.chat(max_tokens=6, extra_body={"ignore_eos": True}).choices[0]
    assert (choice.message.content, *ending(choice)) == ("abab", "length", None)


def test_each_choice_ends_by_itself(scripted):
    scripted.engine.answers = ["one", "two STOP more", "three is far too long"]
    for answer in scripted.both_chats(n=3, stop=" STOP", max_tokens=10):
        assert [choice.index for choice in answer.choices] == [0, 1, 2]
        assert {(choice.message.content, *ending(choice)) for choice in answer.choices} == {
            ("one", "stop", EOS),
            ("two", "stop", " STOP"),
            ("three is f", "length", None),
        }
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (PROMPT_TOKENS, 4 + 8 + 10)


def test_a_client_that_leaves_stops_every_choice(scripted):
    engine = scripted.engine
    engine.gate.clear()
    with scripted.chat(n=3, stream=True):
        wait_for(lambda: engine.running == 3)
    wait_for(lambda: len(set(engine.aborted)) == 3 and not engine.running)


def test_sampling_fields_arrive_and_a_zero_is_not_unset(scripted):
    def seen(*names):
        return {name: scripted.seen[name] for name in names}

    scripted.chat()
    neutral = {"temperature": 1, "top_p": 1, "top_k": None, "repetition_penalty": 1, "seed": None, "logprobs": None}
    assert seen(*neutral) == neutral and scripted.seen["max_tokens"] == 2048 - PROMPT_TOKENS

    fields = {"temperature": 0, "top_p": 0.25, "top_k": 5, "min_p": 0.125, "max_tokens": 9, "ignore_eos": True}
    fields |= {"frequency_penalty": -1, "presence_penalty": 0.5, "repetition_penalty": 1.5, "logit_bias": {7: -100}}
    fields |= {} if scripted.kind == "sglang" else {"seed": 0}
    fields |= {} if scripted.kind == "mlx" else {"min_tokens": 3}
    scripted.chat(extra_body=fields)
    assert seen(*fields) == fields

    scripted.chat(top_p=0, extra_body={"top_k": -1})
    assert seen("top_p", "top_k") == {"top_p": 1, "top_k": 1}


@pytest.mark.parametrize("kind", ["sglang", "vllm", "tokenspeed"])
def test_unset_fields_take_the_models_defaults(serve, kind):
    served = serve(kind, settings={"sampling_defaults": '{"temperature": 0.5, "top_k": 20, "min_p": 0.25, "odd": 1}'})
    served.chat(extra_body={"min_p": 0})
    assert [served.seen[name] for name in ("temperature", "top_k", "min_p")] == [0.5, 20, 0]


def test_choices_get_seeds_of_their_own_that_every_engine_takes(serve):
    served = serve("vllm")
    served.chat(n=2, seed=2**40 + 5)
    assert {seen["seed"] for seen in served.engine.seen} == {5, 6}


def test_stop_strings_wait_for_min_tokens(serve):
    served = serve(settings={"answer": "a.b.c.d"})
    assert served.chat(stop=".", extra_body={"min_tokens": 4}).choices[0].message.content == "a.b.c"


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        ("sglang", {"seed": 1}, "seed"),
        ("mlx", {"min_tokens": 1}, "min_tokens"),
        ("mlx", {"regex": "a+"}, "regex"),
        *((kind, {"echo": True, "logprobs": 1}, "echo") for kind in ("trtllm", "mlx", "tokenspeed")),
    ],
)
def test_what_an_engine_cannot_do_is_refused_or_goes_to_one_that_can(serve, kind, fields, param):
    served = serve(kind)
    with pytest.raises(openai.BadRequestError) as refusal:
        served.complete(extra_body=fields)
    assert (refusal.value.code, refusal.value.param, served.engine.seen) == ("unsupported_parameter", param, [])
    able = serve("vllm", model=served.model)
    for _ in range(3):
        served.complete(extra_body=fields)
    assert len(able.engine.seen) == 3


@pytest.mark.parametrize("alternatives", [0, 2])
def test_chat_logprobs(scripted, alternatives):
    scripted.engine.answer, scripted.engine.chunk_size = "aé", 2
    expected = [logprob(token) for token in ids(scripted, "aé")]
    for answer in scripted.both_chats(logprobs=True, top_logprobs=alternatives):
        entries = answer.choices[0].logprobs.content
        assert [entry.logprob for entry in entries] == expected
        assert (entries[0].token, b"".join(bytes(entry.bytes) for entry in entries)) == ("a", "aé".encode())
        best = [(other.token, other.logprob) for other in entries[0].top_logprobs]
        assert best == [("a", expected[0]), ("b", expected[0] - 1)][:alternatives]


def test_completion_logprobs(scripted):
    scripted.engine.answer = "aéb"
    found = scripted.complete(logprobs=1).choices[0].logprobs
    assert (found.tokens, found.text_offset) == (["a", "bytes:\\xc3", "bytes:\\xa9", "b"], [0, 1, 1, 2])
    assert found.token_logprobs == [logprob(token) for token in ids(scripted, "aéb")]
    assert found.top_logprobs[0] == {"a": found.token_logprobs[0]}
    chunks = [chunk.choices[0].logprobs for chunk in scripted.complete(logprobs=1, stream=True)]
    assert [offset for chunk in chunks if chunk for offset in chunk.text_offset] == found.text_offset


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_a_prompt_is_scored_with_echo(serve, kind):
    served = serve(kind)
    for max_tokens, text in [(0, "abc"), (2, "abcGr")]:
        answer = served.complete("abc", echo=True, logprobs=0, max_tokens=max_tokens)
        (choice,) = answer.choices
        assert (choice.text, choice.logprobs.tokens, answer.usage.completion_tokens) == (text, list(text), max_tokens)
        assert choice.logprobs.token_logprobs == [None, *map(logprob, ids(served, text[1:]))]


def test_tokenspeeds_launch_flags_lose_nothing_silently(serve):
    served = serve(settings={"cumulative": True, "logprobs_enabled": False})
    assert [answer.choices[0].message.content for answer in served.both_chats()] == [ANSWER] * 2
    with pytest.raises(openai.BadRequestError, match="no logprobs"):
        served.chat(logprobs=True, stream=True)


def test_prompt_lists_token_prompts_and_echo(scripted):
    scripted.engine.answer = "!"
    for prompts in (["ab", "cde"], [ids(scripted, "ab"), ids(scripted, "cde")]):
        answer = scripted.complete(prompts, n=2, echo=True)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(
            enumerate(["ab!", "ab!", "cde!", "cde!"])
        )
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 8)
        texts = [""] * 4
        for chunk in scripted.complete(prompts, n=2, echo=True, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == [choice.text for choice in answer.choices]
    assert scripted.complete([5, 6]).choices[0].text == "!" and scripted.seen["input_ids"] == [5, 6]
    for bad in ([], [[]], [259], [-1], ["a", 5], ["a"] * 257):
        error(scripted.post("/v1/completions", prompt=bad), 400)


def test_template_variables_and_a_continued_message(serve):
    served = serve(chat_template="{{ mood }}/{{ reasoning_effort }}/{{ messages[-1].content | trim }}<end>")
    served.chat(reasoning_effort="low", extra_body={"chat_template_kwargs": {"mood": "calm"}})
    assert served.prompt == "calm/low/Hello<end>"
    served.chat([{"role": "assistant", "content": "It is "}], extra_body={"continue_final_message": True})
    assert served.prompt == "//It is "


@pytest.mark.parametrize("ending", ["silently", grpc.StatusCode.INTERNAL, "killed"])
def test_a_stream_that_ends_early_gets_an_error_and_no_invented_stop(scripted, ending):
    engine, reasons = scripted.engine, set()
    engine.gate.clear()
    stream = scripted.chat(stream=True)
    if ending == "killed":
        engine.stop()
    engine.ending = ending
    engine.gate.set()
    with pytest.raises(openai.APIError):
        reasons.update(chunk.choices[0].finish_reason for chunk in stream)
    assert reasons == {None}


def test_engine_errors_become_the_sdks_exceptions(scripted):
    for code, status in [
        ("INVALID_ARGUMENT", 400),
        ("RESOURCE_EXHAUSTED", 429),
        ("INTERNAL", 500),
        ("UNIMPLEMENTED", 501),
        ("UNAVAILABLE", 503),
        ("DEADLINE_EXCEEDED", 504),
    ]:
        scripted.engine.refusal = grpc.StatusCode[code]
        with pytest.raises(openai.APIStatusError, match="scripted refusal") as refusal:
            scripted.chat(stream=True, n=2)
        assert refusal.value.status_code == status


def test_special_tokens_end_an_answer_even_if_the_engine_goes_on(serve, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    served = serve(folder=folder, settings={"answer": "a<|im_start|>b<|endoftext|>c"})
    for stop, expected in [("<|im_start|>", ("a", "stop", "<|im_start|>")), (None, ("ab", "stop", 0))]:
        for answer in served.both_chats(stop=stop):
            assert (answer.choices[0].message.content, *ending(answer.choices[0])) == expected
