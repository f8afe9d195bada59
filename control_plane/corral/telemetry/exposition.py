"""Prometheus's text format."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from corral.telemetry.build import build_metric
from corral.telemetry.metrics import Histogram, Metric, Source


class _Collector(Collector):
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[prometheus_client.Metric]:
        yield from map(_family, [build_metric(), *self._metrics])


def gather(sources: Sequence[Source]) -> list[Metric]:
    """All of one process's."""
    return [metric for source in (_process_metrics, *sources) for metric in source()]


def _process_metrics() -> Iterator[Metric]:
    """The usual ones, on Linux."""
    for family in prometheus_client.PROCESS_COLLECTOR.collect():
        (sample,) = family.samples
        yield Metric(
            "counter" if family.type == "counter" else "gauge",
            sample.name,
            family.documentation,
            (),
            {(): sample.value},
        )


def render(metrics: Sequence[Metric]) -> bytes:
    return prometheus_client.generate_latest(_Collector(metrics))


def _family(metric: Metric) -> prometheus_client.Metric:
    if metric.kind == "histogram":
        histograms = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
        for values, one in metric.series.items():
            assert isinstance(one, Histogram)
            bounds = [*map(str, one.bounds), "+Inf"]
            histograms.add_metric(values, list(zip(bounds, accumulate(one.counts), strict=True)), one.sum)
        return histograms
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    numbers = kind(metric.name, metric.help, labels=metric.labels)
    for values, number in metric.series.items():
        assert not isinstance(number, Histogram)
        numbers.add_metric(values, number)
    return numbers
