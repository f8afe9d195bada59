"""Line charts, and those of the traffic, as SVG paths in a 100 by 100 view box."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from corral.admin.ui.templating import duration, number
from corral.domain.usage import SLOT_SECS, Usage
from corral.store import usage
from corral.store.database import Transaction

#: The seconds that one point covers, by the range's name.
RANGES = {"5 min": SLOT_SECS, "1 h": 60}

POINTS = 60
# Routers report once a second, so a slot is complete only shortly after it ends.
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
    #: Each point's end time and tooltip.
    tooltips: list[tuple[int, str]]


def read(tx: Transaction, point_secs: int) -> list[Chart]:
    end, width = int(tx.now - _SETTLING_SECS) // SLOT_SECS, point_secs // SLOT_SECS
    first = end - POINTS * width
    points = [Usage() for _ in range(POINTS)]
    for slot, counts in usage.since(tx, first).items():
        if slot < end:
            points[(slot - first) // width].add(counts)
    times = [(first + (index + 1) * width) * SLOT_SECS for index in range(POINTS)]

    def rate(name: str) -> list[float]:
        return [getattr(point, name) / point_secs for point in points]

    def ttft(quantile: float) -> list[float | None]:
        return [point.ttft_quantile(quantile) for point in points]

    return [
        line_chart("Requests per second", times, {"requests": rate("requests")}, number),
        line_chart("Tokens per second", times, {"tokens": rate("tokens")}, number),
        line_chart("Errors per second", times, {"failed": rate("failed"), "client errors": rate("refused")}, number),
        line_chart("Time to first token", times, {"median": ttft(0.5), "95th percentile": ttft(0.95)}, duration),
    ]


def line_chart(
    title: str, times: list[int], series: dict[str, Sequence[float | None]], show: Callable[[float], str]
) -> Chart:
    def label(value: float | None) -> str:
        return "none" if value is None else show(value)

    top = round_up(max((value for values in series.values() for value in values if value), default=1))
    lines = [Line(name, _path(values, top), label(values[-1])) for name, values in series.items()]
    tooltips = [", ".join(f"{name} {label(values[at])}" for name, values in series.items()) for at in range(POINTS)]
    return Chart(title, show(top), lines, list(zip(times, tooltips, strict=True)))


def round_up(value: float) -> float:
    decade: float = 10 ** math.floor(math.log10(value))
    return next(step * decade for step in (1, 2, 5, 10) if step * decade >= value)


def _path(values: Sequence[float | None], top: float) -> str:
    """A missing value leaves a gap. `h0` makes a point between two gaps show as a dot."""
    parts = []
    for index, value in enumerate(values):
        if value is not None:
            point = f"{index * 100 / (POINTS - 1):.1f} {100 - value * 100 / top:.1f}"
            parts.append(f"L{point}" if index and values[index - 1] is not None else f"M{point}h0")
    return "".join(parts)
