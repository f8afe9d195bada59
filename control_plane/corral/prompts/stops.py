"""Finding stop strings, or any other markers, in streamed text."""

from collections.abc import Iterable


class StopMatcher:
    """Passes text on, holding back only what may be the start of a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None, str]:
        """The text before the first stop; and if there is one, that stop and the text after it."""
        if not self._stops:
            return text, None, ""
        text = self._held + text
        # The one that ends first wins, so that the result does not depend on how the text was split.
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start, stop = min(found)
            self._held = ""
            return text[:start], stop, text[end:]
        safe = min(_start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of the text that begins the stop string starts."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
