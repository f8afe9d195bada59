"""What the clients ask, and what every engine answers."""

import itertools
import random
from functools import cache
from pydoc_data.topics import topics

import msgspec

MODEL = "bench-model"
#: Each is one token for SmolLM2.
WORDS = (" the", " quick", " brown", " fox", " jumps", " over", " a", " lazy", " dog", ".")

_REQUEST_BYTES = 1024
_SYSTEM = {"role": "system", "content": "You are a helpful assistant. Answer briefly, and say so when you are unsure."}
_serials = itertools.count()


def answer(start: int, end: int) -> str:
    """The text of the answer's tokens from `start` up to `end`."""
    return "".join(WORDS[index % len(WORDS)] for index in range(start, end))


def chat(messages: list[dict[str, str]], tokens: int, *, stream: bool) -> bytes:
    return msgspec.json.encode({"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": stream})


def fresh_chat(tokens: int, *, stream: bool) -> bytes:
    """A request of about 1 KB. It shares its system prompt with the others, and no more."""
    length = _REQUEST_BYTES - 230  # the system prompt and the JSON around the texts
    start = random.randrange(len(_prose()) - length)
    question = f"{next(_serials)}: {_prose()[start : start + length]}"
    return chat([_SYSTEM, {"role": "user", "content": question}], tokens, stream=stream)


@cache
def _prose() -> str:
    """Python's own manual: real English, so that a tokenizer has its usual work."""
    return " ".join(" ".join(topics.values()).split())
