"""Finding stop strings, or any other markers, in streamed text."""

from collections.abc import Iterable


class StopMatcher:
    """Passes text on, holding back only what may be the start of a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        #: For each stop, the length of its prefix that the held text ends with. The next search starts there.
        self._overlaps = [0] * len(self._stops)

    def push(self, text: str) -> tuple[str, str | None, str]:
        """The text before the first stop; and if there is one, that stop and the text after it."""
        if not self._stops:
            return text, None, ""
        held, text = len(self._held), self._held + text
        found, overlaps = [], self._overlaps
        for index, stop in enumerate(self._stops):
            start = text.find(stop[0], held - overlaps[index])
            if start < 0:
                overlaps[index] = 0
            elif (match := text.find(stop, start)) >= 0:
                found.append((match + len(stop), match, stop))
            else:
                overlaps[index] = len(text) - _start_of_overlap(text, stop, start)
        if found:
            # The one that ends first wins, so that the result does not depend on how the text was split.
            end, start, stop = min(found)
            self.flush()
            return text[:start], stop, text[end:]
        safe = len(text) - max(overlaps)
        self._held = text[safe:]
        return text[:safe], None, ""

    def flush(self) -> str:
        held, self._held, self._overlaps = self._held, "", [0] * len(self._stops)
        return held


def _start_of_overlap(text: str, stop: str, earliest: int) -> int:
    """The start of the text's longest suffix that is a prefix of the stop string."""
    start = text.find(stop[0], max(len(text) - len(stop), earliest))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
