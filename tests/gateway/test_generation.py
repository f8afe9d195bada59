import pytest

from tests.support.corral import HELLO, MODEL, content, error

PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
PROMPT_TOKENS = 24


@pytest.fixture
def engine(corral, grpc_engine):
    engine = grpc_engine()
    engine.sampling_defaults = '{"temperature": 0.5, "top_p": 0.75, "top_k": 20, "unknown": 1}'
    engine.id = corral.add(engine.url)
    return engine


def sent_prompt(engine):
    return engine.tokenizer.decode(list(engine.requests[-1].tokenized.input_ids), skip_special_tokens=False)


def test_chat_streamed_and_not(corral, engine):
    create = corral.openai().chat.completions.create
    whole = create(model=MODEL, messages=HELLO)
    assert sent_prompt(engine) == PROMPT
    choice = whole.choices[0]
    assert (choice.message.content, choice.finish_reason, choice.matched_stop) == (engine.answer, "stop", 2)
    generated = len(engine.answer.encode()) + 1
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (PROMPT_TOKENS, generated)

    first, *middle, last, usage = create(
        model=MODEL, messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert first.choices[0].delta.role == "assistant"
    assert [chunk.choices[0].delta.content for chunk in middle] == list(engine.answer)
    assert last.choices[0].finish_reason == "stop"
    assert (usage.choices, usage.usage) == ([], whole.usage)
    assert engine.aborted == []


def test_completions_streamed_and_not(corral, engine):
    create = corral.openai().completions.create
    whole = create(model=MODEL, prompt="Once")
    assert sent_prompt(engine) == "Once"
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 16)
    chunks = create(model=MODEL, prompt=["Once"], max_tokens=100, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == engine.answer


def test_text_parts_and_developer_messages_are_understood(corral, engine):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b" * 5}]
    assert corral.chat(messages=[{"role": "developer", "content": parts}], metadata={"pad": " " * 9000}).ok
    assert sent_prompt(engine).startswith("<|im_start|>system\na\nbbbbb<|im_end|>")


def test_text_that_only_began_like_a_stop_is_kept(corral, engine):
    assert content(corral.chat(stop="end. Or not")) == engine.answer


def test_a_prompt_over_the_context_length_gets_both_numbers(corral, engine):
    for length, limit, numbers in [
        (600, None, ["600", "512"]),
        (500, 13, ["513", "512"]),
        (5_000_000, 1, ["5000000", "512"]),
    ]:
        body = {"model": MODEL, "prompt": "x" * length, "max_tokens": limit}
        refusal = error(corral.request("POST", "/v1/completions", body), 400)
        assert refusal["code"] == "context_length_exceeded"
        assert all(number in refusal["message"] for number in numbers)
    assert corral.worker(engine.id)["requests_total"] == 0
    assert corral.request("POST", "/v1/completions", {"model": MODEL, "prompt": "x" * 511}).ok


def test_what_is_malformed_or_cannot_be_done_is_refused_by_name(corral, engine):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    for fields, param in [
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": 5}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [image]}]}, "messages[0].content[0]"),
        ({"n": 129}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"min_tokens": 6, "max_tokens": 5}, "min_tokens"),
        ({"best_of": 2}, "best_of"),
        ({"guided_regex": "a"}, "guided_regex"),
    ]:
        assert error(corral.chat(**fields), 400)["param"] == param
    assert error(corral.request("POST", "/v1/completions", {"model": MODEL, "prompt": ""}), 400)["param"] == "prompt"
    assert engine.requests == []
    assert corral.chat(n=1, logprobs=False, tools=[], response_format={"type": "text"}, user="me", stop=None).ok
