"""Tokenizing a long text in chunks, since one call takes up to 300 bytes of memory per byte of text."""

from array import array
from bisect import bisect_left

import tokenizers
from tokenizers.models import BPE

from corral.prompts.cancelling import stop_if_cancelled

_PIECE_CHARACTERS = 32 << 10
# An upper bound on the extra tokens that splitting a text adds, even inside a special token.
_TOKENS_PER_CUT = 100
#: A text of up to this size is tokenized in one call.
MAX_WHOLE_BYTES = 256 << 10
#: Up to this size, tokens are estimated from a sample: if the estimate is too low, one call is still affordable.
MAX_SAMPLED_BYTES = 512 << 10
_SAMPLE_CHARACTERS, _SAMPLE_STRIDE = 64, 4096
# A prompt within this multiple of the limit is fully tokenized, so that the error can give its exact length.
_EXACT_COUNT_FACTOR = 2
_MIN_PIECE_BYTES = 4096
# Windows overlap by four margins. Tokens near a window's edge may be wrong, so only the middle two are compared.
_MARGIN = 512
_MAX_WORD_TOKENS = 64


def is_long(text: str) -> bool:
    return len(text) > MAX_WHOLE_BYTES or (len(text) > MAX_WHOLE_BYTES // 4 and len(text.encode()) > MAX_WHOLE_BYTES)


def is_worth_counting(backend: tokenizers.Tokenizer, text: str, max_tokens: int) -> bool:
    """Whether to call `has_more_tokens` first: the text is very large, or a sample puts it far over the limit."""
    if len(text) <= max(_EXACT_COUNT_FACTOR * max_tokens, _MIN_PIECE_BYTES) and not is_long(text):
        return False
    if len(text) > MAX_SAMPLED_BYTES or len(text.encode()) > MAX_SAMPLED_BYTES:
        return True
    sample = "".join(text[at : at + _SAMPLE_CHARACTERS] for at in range(0, len(text), _SAMPLE_STRIDE))
    return _count(backend, sample) * len(text) // len(sample) > min(_EXACT_COUNT_FACTOR * max_tokens, MAX_WHOLE_BYTES)


def has_more_tokens(backend: tokenizers.Tokenizer, text: str, max_tokens: int) -> bool:
    """Whether the text is certainly over the limit. If not, tokenizing it costs about as much as a text that fits."""
    data, start, count = text.encode(), 0, 0
    size = max(max_tokens + 2 * _TOKENS_PER_CUT, _MIN_PIECE_BYTES)
    # Stop once the rest cannot exceed the limit, even at one token per byte.
    while count <= max_tokens < count + len(data) - start:
        stop_if_cancelled()
        size = min(size, MAX_WHOLE_BYTES)
        piece = data[start : start + size].decode(errors="ignore")
        count += max(_count(backend, piece) - _TOKENS_PER_CUT, 0)
        # Pieces grow, since each cut makes the count less exact.
        start, size = start + size, 2 * size
    return count > max_tokens


def _count(backend: tokenizers.Tokenizer, text: str) -> int:
    return len(backend.encode_batch_fast([text], add_special_tokens=False)[0])


def encode_in_windows(
    backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool, within_words: bool
) -> "array[int] | None":
    """Tokenize overlapping windows, and join them where their tokens agree. None if they never do."""
    # BPE's result is fixed by its adjacent pairs, so two results that share a token can be joined there.
    within_words = within_words and isinstance(backend.model, BPE)
    before, after = _special_tokens(backend) if add_special_tokens else ([], [])
    ids, window, taken = array("I", before), _Window(backend, text, 0, _PIECE_CHARACTERS), 0
    while window.end < len(text):
        seam = window.end - 3 * _MARGIN
        if window.can_end(within_words):
            following = _Window(backend, text, window.word_start(seam - _MARGIN), _PIECE_CHARACTERS)
            if window.tokens_after(seam) == following.tokens_after(seam):
                ids.extend(window.ids[taken : window.index(seam)])
                window, taken = following, following.index(seam)
                continue
        if len(window.text) >= MAX_WHOLE_BYTES:
            return None
        window = _Window(backend, text, window.start, 2 * len(window.text))
    ids.extend(window.ids[taken:] + after)
    return ids


class _Window:
    """A tokenized slice of the text. Positions are offsets into the whole text."""

    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, size: int) -> None:
        stop_if_cancelled()
        self.text = text[start : start + size]
        self.start, self.end = start, start + len(self.text)
        [self._encoding] = backend.encode_batch([self.text], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def index(self, position: int) -> int:
        """The index of the first token that starts at or after the position."""
        return bisect_left(range(len(self.ids)), position, key=self._position)

    def tokens_after(self, position: int) -> list[tuple[int, int]]:
        indices = range(self.index(position), self.index(position + 2 * _MARGIN))
        return [(self.ids[index], self._position(index)) for index in indices]

    def word_start(self, position: int) -> int:
        """The start of the word at the position. A window must begin at one, as digits are grouped from there."""
        index = self.index(position)
        first, _ = self._encoding.word_to_tokens(self._word(index)) or (index, index)
        is_near = index - first <= _MAX_WORD_TOKENS and self._position(first) > position - _MARGIN
        return self._position(first if is_near else index)

    def can_end(self, within_words: bool) -> bool:
        """Whether what follows the window can change only its last tokens."""
        first, last = self.index(self.end - 3 * _MARGIN), self.index(self.end - _MARGIN) - 1
        if first >= last:
            return False
        # How white space after a line break is split depends on whether another break follows.
        spaces = self.text[len(self.text.rstrip()) :]
        if 0 <= max(spaces.rfind("\n"), spaces.rfind("\r")) < len(spaces) - _MARGIN:
            return False
        return within_words or self._word(last) - self._word(first) > 2

    def _position(self, index: int) -> int:
        offset, _ = self._encoding.token_to_chars(index) or (0, 0)
        return self.start + offset

    def _word(self, index: int) -> int:
        return self._encoding.token_to_word(index) or 0


def _special_tokens(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer adds before and after a text."""
    sample = backend.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])
