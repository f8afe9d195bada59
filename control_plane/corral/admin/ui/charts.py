"""Usage over time, as lines in a box of 100 by 100."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from corral.admin.ui.templating import duration, number
from corral.domain.usage import SLOT_SECS, Usage
from corral.store import usage
from corral.store.database import Transaction

#: The seconds that one point covers, by the range's name.
RANGES = {"5 min": SLOT_SECS, "1 h": 60}

_POINTS = 60
# Routers report once a second, so a slot is whole only a little after its end.
_SETTLING_SECS = 2


@dataclass(frozen=True)
class Line:
    name: str
    path: str
    latest: str


@dataclass(frozen=True)
class Chart:
    title: str
    top: str
    lines: list[Line]
    #: For each point, when it ends and each line's value in words.
    readings: list[tuple[int, str]]


def read(tx: Transaction, point_secs: int) -> list[Chart]:
    end, width = int(tx.now - _SETTLING_SECS) // SLOT_SECS, point_secs // SLOT_SECS
    first = end - _POINTS * width
    points = [Usage() for _ in range(_POINTS)]
    for slot, counts in usage.since(tx, first).items():
        if slot < end:
            points[(slot - first) // width].add(counts)
    times = [(first + (index + 1) * width) * SLOT_SECS for index in range(_POINTS)]

    def rate(name: str) -> list[float]:
        return [getattr(point, name) / point_secs for point in points]

    waits = {"median": [p.wait_secs(0.5) for p in points], "95th percentile": [p.wait_secs(0.95) for p in points]}
    return [
        _chart("Requests a second", times, {"requests": rate("requests")}, number),
        _chart("Tokens a second", times, {"tokens": rate("tokens")}, number),
        _chart("Errors a second", times, {"failed": rate("failed"), "client errors": rate("refused")}, number),
        _chart("Time to first token", times, dict(waits), duration),
    ]


def _chart(
    title: str, times: list[int], series: dict[str, Sequence[float | None]], show: Callable[[float], str]
) -> Chart:
    def words(value: float | None) -> str:
        return "none" if value is None else show(value)

    top = _round_up(max((value for values in series.values() for value in values if value), default=1))
    lines = [Line(name, _path(values, top), words(values[-1])) for name, values in series.items()]
    readings = [", ".join(f"{name} {words(values[at])}" for name, values in series.items()) for at in range(_POINTS)]
    return Chart(title, show(top), lines, list(zip(times, readings, strict=True)))


def _round_up(value: float) -> float:
    decade: float = 10 ** math.floor(math.log10(value))
    return next(step * decade for step in (1, 2, 5, 10) if step * decade >= value)


def _path(values: Sequence[float | None], top: float) -> str:
    """A missing value leaves a gap. `h0` makes a point between two gaps show as a dot."""
    parts = []
    for index, value in enumerate(values):
        if value is not None:
            point = f"{index * 100 / (_POINTS - 1):.1f} {100 - value * 100 / top:.1f}"
            parts.append(f"L{point}" if index and values[index - 1] is not None else f"M{point}h0")
    return "".join(parts)
