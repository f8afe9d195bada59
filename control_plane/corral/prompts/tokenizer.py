"""Tokenizing, and incremental detokenizing."""

import codecs
import re
from array import array
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import tokenizers
from tokenizers.decoders import ByteLevel, DecodeStream

from corral.domain.errors import InvalidRequest
from corral.prompts import bundle, long_texts
from corral.prompts.bundle import Files, TokenizerError
from corral.prompts.cancelling import stop_if_cancelled
from corral.prompts.template import ChatTemplate

# Enough of the prompt for a decoder to know whether the first word starts with a space.
_PROMPT_CONTEXT_TOKENS = 4
_MAX_TOKENS_PER_CHARACTER = 4
_MAX_HELD_TOKENS = 32
# Tokenizing in windows is slower than one call, so only texts well beyond a usual context length use it.
_WINDOWED_CHARACTERS = 1 << 20
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
_BYTES_BY_CHARACTER = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}


class TooManyTokens(Exception):
    """The text is over the token limit, as found without tokenizing all of it."""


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
        named_tokens, sources = bundle.special_tokens(files), bundle.template_sources(files)
        self._templates = {name: ChatTemplate(source, named_tokens) for name, source in sources.items()}
        self.template_text = "".join(sources.values())
        self.model_files = {name: files[name] for name in bundle.MODEL_FILE_NAMES if name in files}
        self._added = self._backend.get_added_tokens_decoder()
        self._special = frozenset(token for token, added in self._added.items() if added.special)
        self._is_byte_level = isinstance(self._backend.decoder, ByteLevel)
        #: Filled as tokens are met. Only byte-level decoding does not depend on a token's neighbours.
        self._texts: dict[int, str] | None = {} if self._is_byte_level else None
        self.size: int = max(self._backend.get_vocab_size(), max(self._added, default=0) + 1)
        self.eos_tokens = (*self.token_ids([named_tokens.get("eos_token", "")]), *bundle.eos_tokens(files))

    def template(self, *, for_tools: bool = False, for_images: bool = False) -> ChatTemplate:
        found = (
            (self._templates.get("images") if for_images else None)
            or (self._templates.get("tool_use") if for_tools else None)
            or self._templates.get("default")
        )
        if found is None:
            message = "The model has no chat template: use /v1/completions, or set the worker's chat_template"
            raise InvalidRequest(message, code="no_chat_template", param="messages")
        return found

    def encode(self, text: str, *, add_special_tokens: bool, max_tokens: int | None = None) -> list[int]:
        """Raises TooManyTokens for a text that is far over `max_tokens`."""
        if (
            max_tokens is not None
            and long_texts.is_worth_counting(self._backend, text, max_tokens)
            and long_texts.has_more_tokens(self._backend, text, max_tokens)
        ):
            raise TooManyTokens
        if len(text) > _WINDOWED_CHARACTERS and (
            joined := long_texts.encode_in_windows(
                self._backend, text, add_special_tokens=add_special_tokens, within_words=False
            )
        ):
            return joined.tolist()
        stop_if_cancelled()
        # The batch calls are the ones that release the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_unbounded(self, text: str, param: str, *, add_special_tokens: bool) -> "array[int]":
        """Tokenize a text of any length in bounded memory."""
        if not long_texts.is_long(text):
            return array("I", self.encode(text, add_special_tokens=add_special_tokens))
        ids = long_texts.encode_in_windows(
            self._backend, text, add_special_tokens=add_special_tokens, within_words=True
        )
        if ids is None:
            message = f"The {param} has a run of about {long_texts.MAX_WHOLE_BYTES} characters that cannot be split"
            raise InvalidRequest(message, code="context_length_exceeded", param=param)
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        text: str = self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]
        return text

    def token_id(self, text: str) -> int | None:
        token: int | None = self._backend.token_to_id(text)
        return token

    def token_ids(self, texts: Iterable[str]) -> list[int]:
        """The ids of the texts that are single tokens. Others are skipped."""
        return [token for text in texts if (token := self.token_id(text)) is not None]

    def token_bytes(self, token: int) -> bytes:
        """The token's raw bytes, which may be part of a UTF-8 character."""
        if token in self._added:
            return str(self._added[token].content).encode()
        piece: str = self._backend.id_to_token(token) or ""
        if self._is_byte_level:
            with suppress(UnicodeEncodeError):
                return piece.translate(_BYTES_BY_CHARACTER).encode("latin-1")
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

    def ends_inside_character(self, ids: Sequence[int]) -> bool:
        """Whether their text, without special tokens, ends with only the first bytes of a character."""
        shown = [token for token in ids[-_MAX_HELD_TOKENS:] if token not in self._special]
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(b"".join(map(self.token_bytes, shown[-_MAX_TOKENS_PER_CHARACTER:])))
        return bool(decoder.getstate()[0])

    def hidden_tokens(self, but: Collection[str] = ()) -> frozenset[int]:
        """The special tokens, which a client does not see."""
        return self._special.difference(self.token_ids(but)) if but else self._special

    def detokenizer(self, continuing: Sequence[int] = (), hidden: Collection[int] | None = None) -> "Detokenizer":
        hidden = self._special if hidden is None else hidden
        context = [token for token in continuing[-_PROMPT_CONTEXT_TOKENS:] if token not in hidden]
        if self._backend.decode(context, skip_special_tokens=False).endswith("\ufffd"):
            context = []  # the decoder would repeat the prompt's text along with its unfinished character
        return Detokenizer(self._backend, context, hidden, self._texts)


class Detokenizer:
    """Emits text as soon as its characters are complete."""

    def __init__(
        self, backend: tokenizers.Tokenizer, context: list[int], hidden: Collection[int], texts: dict[int, str] | None
    ) -> None:
        """`texts` has each token's own text, which is empty if that is not whole characters."""
        self._backend, self._texts = backend, texts
        self._hidden = hidden
        self._stream = DecodeStream(context, skip_special_tokens=False)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        if self._texts is not None and not self._held:
            if (known := self._texts.get(token)) is None:
                known = self._decode([token])
                if known:  # or it is no token, and a faulty engine could fill the table
                    known = self._texts[token] = "" if "\ufffd" in known else known
            if known:
                return known
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:  # invalid bytes made the decoder revise text that is already sent
            self._stream = DecodeStream(skip_special_tokens=False)
            return self.flush()
        if text is None:
            return self._release_old() if len(self._held) > _MAX_HELD_TOKENS else ""
        self._held.clear()
        return text

    def flush(self) -> str:
        """The text still held at the end: an incomplete character, and whatever shares a token with it."""
        text = self._decode(self._held)
        self._held.clear()
        return text

    def _release_old(self) -> str:
        """Emit the oldest held tokens. Each step decodes all that are held, which is quadratic on invalid bytes."""
        old, new = self._held[:-_MAX_TOKENS_PER_CHARACTER], self._held[-_MAX_TOKENS_PER_CHARACTER:]
        text = self._decode(old)
        if text + self._decode(new) != self._decode(self._held):
            return ""
        self._stream, self._held = DecodeStream(skip_special_tokens=False), []
        return text + "".join(map(self.push, new))

    def _decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text
