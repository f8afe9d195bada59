"""From text to token ids, and back a token at a time."""

from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from corral.domain.errors import InvalidRequest
from corral.prompts import bundle
from corral.prompts.bundle import Files, TokenizerError
from corral.prompts.template import ChatTemplate

# Enough of the prompt for a decoder to know whether the first word starts with a space.
_PROMPT_CONTEXT_TOKENS = 4


class Tokenizer:
    def __init__(self, files: Files) -> None:
        if "tokenizer.json" not in files:
            raise TokenizerError("it has no tokenizer.json")
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # the library raises plain Exception
            raise TokenizerError(f"tokenizer.json cannot be read: {error}") from None
        # Settings left over from training would cut a long prompt silently.
        self._backend.no_truncation()
        self._backend.no_padding()
        source = bundle.template_source(files)
        self._template = ChatTemplate(source, bundle.special_tokens(files)) if source else None

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        if self._template is None:
            message = "The model has no chat template: use /v1/completions, or set the worker's chat_template"
            raise InvalidRequest(message, code="no_chat_template", param="messages")
        return self._template.render(messages)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def detokenizer(self, continuing: Sequence[int] = ()) -> "Detokenizer":
        context = list(continuing[-_PROMPT_CONTEXT_TOKENS:])
        if self._backend.decode(context).endswith("\ufffd"):
            context = []  # the decoder would repeat the prompt's text along with its unfinished character
        return Detokenizer(self._backend, context)


class Detokenizer:
    """Gives text as soon as its characters are whole."""

    def __init__(self, backend: tokenizers.Tokenizer, context: list[int]) -> None:
        self._backend = backend
        self._stream = DecodeStream(context, skip_special_tokens=True)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:  # invalid bytes made the decoder revise text that is already sent
            self._stream = DecodeStream(skip_special_tokens=True)
            return self.flush()
        if text is None:
            return ""
        self._held.clear()
        return text

    def flush(self) -> str:
        """What is left at the end: an unfinished character, and whatever shares a token with it."""
        text: str = self._backend.decode(self._held, skip_special_tokens=True)
        self._held.clear()
        return text
