"""Metrics as plain data, so that counting needs no library and no lock."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from corral_common.buckets import LONG_BOUNDS


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float] = LONG_BOUNDS) -> None:
        self.bounds = bounds
        #: Up to each bound from the one before, and then beyond the last.
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def copy(self) -> "Histogram":
        copied = Histogram(self.bounds)
        copied.counts, copied.sum = self.counts.copy(), self.sum
        return copied


Series = Mapping[tuple[str, ...], float | Histogram]


class Metric(NamedTuple):
    """As it stood at one moment. It shares nothing with what goes on counting, so a thread may read it."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    help: str
    labels: Sequence[str]
    #: By the labels' values.
    series: Series


Source = Callable[[], Iterable[Metric]]


def counter(name: str, help: str, labels: Sequence[str], series: Mapping[tuple[str, ...], float]) -> Metric:
    return Metric("counter", name, help, labels, dict(series))


def gauge(name: str, help: str, labels: Sequence[str], series: Mapping[tuple[str, ...], float]) -> Metric:
    return Metric("gauge", name, help, labels, dict(series))


def single(name: str, help: str, value: float) -> Metric:
    return gauge(name, help, (), {(): value})


def histogram(name: str, help: str, labels: Sequence[str], series: Mapping[tuple[str, ...], Histogram]) -> Metric:
    return Metric("histogram", name, help, labels, {values: one.copy() for values, one in series.items()})
