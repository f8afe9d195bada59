"""The tokens that a request has seen, for its penalties."""

from array import array
from collections.abc import Iterable, Sequence


class TokenCounts:
    """Packed arrays, so that a step copies them and does not rebuild them."""

    def __init__(self, prompt: Iterable[int], output: Sequence[int]) -> None:
        """`output` may grow. The prompt's tokens are listed, but only the output's are counted."""
        self._output, self._counted = output, 0
        self._places = {token: place for place, token in enumerate(set(prompt))}
        self._tokens, self._counts = array("i", self._places), array("i", [0]) * len(self._places)

    def packed(self) -> tuple[bytes, bytes]:
        """Each distinct token, and how often the output has it, as 32-bit integers."""
        for token in self._output[self._counted :]:
            place = self._places.setdefault(token, len(self._tokens))
            if place == len(self._tokens):
                self._tokens.append(token)
                self._counts.append(0)
            self._counts[place] += 1
        self._counted = len(self._output)
        return self._tokens.tobytes(), self._counts.tobytes()
