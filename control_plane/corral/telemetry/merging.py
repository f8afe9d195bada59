"""One server's metrics from those of its processes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import add

from corral.telemetry.metrics import Histogram, Metric

# Gauges add up, except for these, of which each process has its own view of one thing.
_RULES: dict[str, Callable[[float, float], float]] = {
    **dict.fromkeys(("corral_circuit_state", "corral_legs_limit", "corral_snapshot_age_seconds"), max),
    **dict.fromkeys(("corral_engine_waiting_requests", "corral_engine_kv_usage_ratio"), max),
    "corral_prefix_index_entries": max,
    **dict.fromkeys(("corral_database_up", "corral_snapshot_revision", "corral_router_peers"), min),
    **dict.fromkeys(("process_start_time_seconds", "process_max_fds"), min),
}


class MergedMetrics:
    """A process that has died keeps the counts that were last shown of it, so that no counter goes back."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, Sequence[Metric]] = {}
        self._retired: list[Metric] = []

    def retire(self, process: Hashable) -> None:
        counted = (metric for metric in self._latest.pop(process, ()) if metric.kind != "gauge")
        self._retired = _merge([*self._retired, *counted])

    def merge(self, own: Sequence[Metric], others: Mapping[int, Sequence[Metric]]) -> list[Metric]:
        """A process that has not answered counts as it last did."""
        self._latest |= others.items()
        live = [*own, *(metric for metrics in self._latest.values() for metric in metrics)]
        # The series of a worker or a model end when it is removed.
        known = {labels[:1] for metric in live for labels in metric.series} | {(), ("",)}
        self._retired = [
            metric._replace(series={labels: value for labels, value in metric.series.items() if labels[:1] in known})
            for metric in self._retired
        ]
        return _merge([*live, *self._retired])


def _merge(metrics: Iterable[Metric]) -> list[Metric]:
    merged: dict[str, tuple[Metric, dict[tuple[str, ...], float | Histogram]]] = {}
    for metric in metrics:
        _, series = merged.setdefault(metric.name, (metric, {}))
        for labels, value in metric.series.items():
            series[labels] = _combine(metric.name, series[labels], value) if labels in series else value
    return [metric._replace(series=series) for metric, series in merged.values()]


def _combine(name: str, first: float | Histogram, second: float | Histogram) -> float | Histogram:
    if not isinstance(first, Histogram) and not isinstance(second, Histogram):
        return _RULES.get(name, add)(first, second)
    assert isinstance(first, Histogram) and isinstance(second, Histogram)
    total = Histogram(first.bounds)
    total.counts, total.sum = list(map(add, first.counts, second.counts)), first.sum + second.sum
    return total
