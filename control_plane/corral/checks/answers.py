"""Reading a worker's answer to a check, and holding it against another worker's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

import msgspec
from msgspec import Struct

_MIN_COSINE = 0.99
# A token this likely was in no near tie.
_SURE_LOGPROB = -0.4
_SHOWN_VALUES = 4


class Choice(NamedTuple):
    """One generated token."""

    token: str
    #: By token: its own, and its likeliest alternatives'.
    logprobs: dict[str, float]


@dataclass(frozen=True)
class Answer:
    text: str = ""
    #: As the engine counts them. One that ends at once has a token and no text.
    tokens: int = 0
    choices: Sequence[Choice] = ()
    embedding: Sequence[float] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.tokens or any(self.embedding))

    def __str__(self) -> str:
        if self.embedding:
            first = ", ".join(f"{value:.3g}" for value in self.embedding[:_SHOWN_VALUES])
            return f"an embedding of {len(self.embedding)} values: {first}, …"
        return self.text


class _Alternative(Struct):
    token: str
    logprob: float | None = None


class _ChatLogprob(_Alternative):
    top_logprobs: list[_Alternative] | None = None


class _Logprobs(Struct):
    """A chat has the first field, and a completion the others."""

    content: list[_ChatLogprob] | None = None
    tokens: list[str] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Output(Struct):
    message: _Message | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(Struct):
    completion_tokens: int | None = None


class _Embedding(Struct):
    embedding: list[float]


class _Response(Struct):
    choices: list[_Output] | None = None
    data: list[_Embedding] | None = None
    usage: _Usage | None = None


def read_answer(body: bytes) -> Answer | None:
    """None if the body is not a chat, a completion or an embedding in OpenAI's form."""
    try:
        response = msgspec.json.decode(body, type=_Response)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if response.data:
        return Answer(embedding=response.data[0].embedding)
    if not response.choices:
        return None
    output = response.choices[0]
    message = output.message or _Message(output.text)
    # A reasoning model may spend all of a short answer on its reasoning.
    text = message.content or message.reasoning_content or message.reasoning or ""
    return Answer(text, (response.usage and response.usage.completion_tokens) or 0, _choices(output.logprobs))


def difference(ours: Answer, theirs: Answer, tolerance: float) -> str | None:
    """How they differ by more than hardware can explain, or None if they agree."""
    if ours.embedding or theirs.embedding:
        similarity = _cosine(ours.embedding, theirs.embedding)
        return None if similarity >= _MIN_COSINE else f"the embeddings' cosine similarity is {similarity:.3f}"
    if ours.choices and theirs.choices:
        return _logprob_difference(ours.choices, theirs.choices, tolerance) or _early_end(ours, theirs)
    # Without logprobs a near tie cannot be seen, so the texts may part in their second half.
    texts = [ours.text.strip(), theirs.text.strip()]
    shared = len(commonprefix(texts))  # noqa: RUF071  (by character is what is meant)
    return None if 2 * shared >= max(map(len, texts)) else f"the texts differ from character {shared + 1}"


def _logprob_difference(ours: Sequence[Choice], theirs: Sequence[Choice], tolerance: float) -> str | None:
    for number, (one, other) in enumerate(zip(ours, theirs, strict=False), 1):
        for token in (one.token, other.token):
            if token not in one.logprobs or token not in other.logprobs:
                return f"token {number} is {one.token!r}, against {other.token!r}"
            if abs((own := one.logprobs[token]) - (peer := other.logprobs[token])) > tolerance:
                return f"at token {number}, the logprob of {token!r} is {own:.2f}, against {peer:.2f}"
        if one.token != other.token:
            return None  # a near tie, after which their contexts differ
    return None


def _early_end(ours: Answer, theirs: Answer) -> str | None:
    """Some engines leave the end token out of their logprobs."""
    shorter, longer = sorted((ours, theirs), key=lambda answer: len(answer.choices))
    count = len(shorter.choices)
    if count == len(longer.choices) or longer.text == shorter.text or not longer.text.startswith(shorter.text):
        return None
    following = longer.choices[count]
    is_sure = following.logprobs.get(following.token, -math.inf) > _SURE_LOGPROB
    return (
        f"one answer ends after {count} token(s), where the other goes on with {following.token!r}" if is_sure else None
    )


def _choices(logprobs: _Logprobs | None) -> list[Choice]:
    if logprobs is None:
        return []
    if logprobs.content:
        # Reversed, since several tokens can be spelt alike, and the likeliest of them must count.
        rows = [
            (one.token, {a.token: a.logprob for a in [*reversed(one.top_logprobs or ()), one]})
            for one in logprobs.content
        ]
    else:
        rows = [
            (token, row or {}) for token, row in zip(logprobs.tokens or (), logprobs.top_logprobs or (), strict=False)
        ]
    return [Choice(token, {name: value for name, value in row.items() if value is not None}) for token, row in rows]


def _cosine(one: Sequence[float], other: Sequence[float]) -> float:
    if len(one) != len(other) or not (norms := math.hypot(*one) * math.hypot(*other)):
        return 0.0
    return sum(a * b for a, b in zip(one, other, strict=True)) / norms
