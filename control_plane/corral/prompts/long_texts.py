"""Tokenizing a long text in pieces. At once, it takes up to 300 bytes of memory for each of its bytes."""

from array import array
from bisect import bisect_left

import tokenizers
from tokenizers.models import BPE

from corral.prompts.cancelling import stop_if_cancelled

_PIECE_CHARACTERS = 32 << 10
# More than a cut adds, even one through a special token.
_TOKENS_PER_CUT = 100
#: A text of up to this size is tokenized at once.
MAX_WHOLE_BYTES = 256 << 10
#: Up to this size, a text that a sample misjudges can still be tokenized at once.
MAX_SAMPLED_BYTES = 512 << 10
_SAMPLE_CHARACTERS, _SAMPLE_STRIDE = 64, 4096
# Times the context. A prompt that is nearer is tokenized, so that its refusal can say how long it is.
_FAR_PAST = 2
_MIN_PIECE_BYTES = 4096
# Windows overlap by four of these. Their ends may be tokenized wrongly, so the middle two are compared.
_MARGIN = 512
_MAX_WORD_TOKENS = 64


def is_long(text: str) -> bool:
    return len(text) > MAX_WHOLE_BYTES or (len(text) > MAX_WHOLE_BYTES // 4 and len(text.encode()) > MAX_WHOLE_BYTES)


def is_worth_counting(backend: tokenizers.Tokenizer, text: str, most: int) -> bool:
    """Before it is tokenized: if that could take much memory, or if a sample says that it is far past `most` tokens."""
    if len(text) <= max(_FAR_PAST * most, _MIN_PIECE_BYTES) and not is_long(text):
        return False
    if len(text) > MAX_SAMPLED_BYTES or len(text.encode()) > MAX_SAMPLED_BYTES:
        return True
    sample = "".join(text[at : at + _SAMPLE_CHARACTERS] for at in range(0, len(text), _SAMPLE_STRIDE))
    return _count(backend, sample) * len(text) // len(sample) > min(_FAR_PAST * most, MAX_WHOLE_BYTES)


def has_more_tokens(backend: tokenizers.Tokenizer, text: str, most: int) -> bool:
    """True is certain. False means that tokenizing it all costs about as much as for a text that fits."""
    data, start, count = text.encode(), 0, 0
    size = max(most + 2 * _TOKENS_PER_CUT, _MIN_PIECE_BYTES)
    # A token has a byte at least.
    while count <= most < count + len(data) - start:
        stop_if_cancelled()
        size = min(size, MAX_WHOLE_BYTES)
        piece = data[start : start + size].decode(errors="ignore")
        count += max(_count(backend, piece) - _TOKENS_PER_CUT, 0)
        # Pieces grow, since each cut makes the count less exact.
        start, size = start + size, 2 * size
    return count > most


def _count(backend: tokenizers.Tokenizer, text: str) -> int:
    return len(backend.encode_batch_fast([text], add_special_tokens=False)[0])


def encode_in_windows(
    backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool, within_words: bool
) -> "array[int] | None":
    """The whole text's ids, from windows that are joined where they agree. None if there is no such place."""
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
    """Positions are those in the whole text."""

    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, size: int) -> None:
        stop_if_cancelled()
        self.text = text[start : start + size]
        self.start, self.end = start, start + len(self.text)
        [self._encoding] = backend.encode_batch([self.text], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def index(self, position: int) -> int:
        """Of the first token that starts there or later."""
        return bisect_left(range(len(self.ids)), position, key=self._position)

    def tokens_after(self, position: int) -> list[tuple[int, int]]:
        indices = range(self.index(position), self.index(position + 2 * _MARGIN))
        return [(self.ids[index], self._position(index)) for index in indices]

    def word_start(self, position: int) -> int:
        """Near the position. Digits are grouped from a word's start, so the next window must begin at one."""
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
    """Those that go before a text, and after it."""
    sample = backend.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])
