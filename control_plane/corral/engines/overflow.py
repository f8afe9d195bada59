"""Reading the sizes from an engine's refusal of a prompt that does not fit. Most give them only in their message."""

import re
from typing import Any

from corral.domain.errors import Overflow

_CONTEXT_LENGTH = re.compile(r"(?:context length|model length)(?: is| of)? \(?(\d{1,12})")
_ONLY_MAX_TOKENS = re.compile(r"tokens=\d{1,12} cannot be greater than max_model_len=\D{0,20}(\d{1,12})")
_PROMPT_TOKENS = re.compile(
    r"(\d{1,12}) (?:input tokens|in the messages|tokens from the input)|(?:input \(|\(length )(\d{1,12})"
)
_MAX_MESSAGE = 2000


def read_overflow(body: Any, message: str, max_tokens: int | None) -> Overflow | None:
    """None if the error is about something else. `max_tokens` is the request's."""
    match body:
        case {"error": {"n_prompt_tokens": int(prompt_tokens), "n_ctx": int(context_length)}}:  # llama.cpp
            return Overflow(prompt_tokens, max_tokens, context_length)
    if limit := _ONLY_MAX_TOKENS.search(message, 0, _MAX_MESSAGE):  # vLLM has not yet looked at the prompt
        return Overflow(1, max_tokens, int(limit[1]))
    if not (limit := _CONTEXT_LENGTH.search(message, 0, _MAX_MESSAGE)):
        return None
    # vLLM does not count the tokens of a text that is far too long.
    counts = [int(found[1] or found[2]) for found in _PROMPT_TOKENS.finditer(message, 0, _MAX_MESSAGE)]
    is_counted = counts and "characters" not in message
    return Overflow(counts[0] if is_counted else int(limit[1]) + 1, max_tokens, int(limit[1]))
