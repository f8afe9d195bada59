"""Usage by day, as stacked bars in a 100 by 100 view box."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date

from corral.admin.ui.charts import round_up
from corral.domain.key_usage import Dimension, UsageRow

# The style sheet has this many colours, and grey for the rest.
_MAX_SERIES = 5
# A longer range puts several days in each bar.
_MAX_BARS = 100
_BAR_SHARE = 0.8


@dataclass(frozen=True)
class Series:
    #: None stands for all those that are not among the largest.
    name: str | None
    total: int
    path: str


@dataclass(frozen=True)
class BarChart:
    title: str
    top: int
    series: list[Series]
    #: One for each bar.
    tooltips: list[str]


def tokens_of(row: UsageRow) -> int:
    return row.prompt_tokens + row.output_tokens


def draw(rows: Sequence[UsageRow], by: Dimension, first: date, last: date) -> list[BarChart]:
    """`rows` are grouped by day and `by`. Both charts have the same series, so that a colour means one thing."""
    tokens: Counter[str] = Counter()
    for row in rows:
        tokens[getattr(row, by)] += tokens_of(row)
    largest = [name for name, _ in tokens.most_common(_MAX_SERIES)]
    names = [*largest, *([None] if len(tokens) > _MAX_SERIES else [])]
    days = range(first.toordinal(), last.toordinal() + 1)
    width = math.ceil(len(days) / _MAX_BARS)
    periods = [_describe(days[start : start + width]) for start in range(0, len(days), width)]

    def chart(noun: str, measure: Callable[[UsageRow], int]) -> BarChart:
        values = {name: [0] * len(periods) for name in names}
        for row in rows:
            name, bar = getattr(row, by), (date.fromisoformat(str(row.day)) - first).days // width
            values[name if name in values else None][bar] += measure(row)
        return _stack(f"{noun} by day" if width == 1 else f"{noun} in each {width:,} days", periods, values)

    return [chart("Tokens", tokens_of), chart("Requests", lambda row: row.requests)]


def _describe(days: range) -> str:
    return " to ".join(str(date.fromordinal(day)) for day in sorted({days[0], days[-1]}))


def _stack(title: str, periods: list[str], values: dict[str | None, list[int]]) -> BarChart:
    bars = list(zip(*values.values(), strict=True))
    top = int(round_up(max(1, *map(sum, bars))))
    step, floors, series = 100 / len(periods), [100.0] * len(periods), []
    for name, counts in values.items():
        path = ""
        for index, count in enumerate(counts):
            if count:
                left, width, height = (index + (1 - _BAR_SHARE) / 2) * step, step * _BAR_SHARE, count * 100 / top
                path += f"M{left:.2f} {floors[index]:.2f}v{-height:.2f}h{width:.2f}v{height:.2f}z"
                floors[index] -= height
        series.append(Series(name, sum(counts), path))
    parts = ([f"{name or 'others'} {n:,}" for name, n in zip(values, bar, strict=True) if n] for bar in bars)
    tooltips = [f"{period}: {'; '.join(part) or 'none'}" for period, part in zip(periods, parts, strict=True)]
    return BarChart(title, top, series, tooltips)
