"""What one router has served, by model."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from corral.telemetry.metrics import Histogram, Metric, counter, histogram
from corral_common.buckets import SHORT_BOUNDS

_TOTALS = {
    "failovers": "Tries after a request's first.",
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Prompt tokens that engines found in their caches.",
    "output_tokens": "Tokens in answers.",
}
_TIMES = {
    "request_duration": "From a request's arrival to its end.",
    "time_to_first_token": "From a request's arrival to its first token.",
    "token_gap": "Between a stream's tokens, as the router reads them.",
}


@dataclass(slots=True)
class ModelCounts:
    model: str
    #: By route and status.
    requests: dict[tuple[str, int], int] = field(default_factory=partial(defaultdict, int))
    #: By error code.
    errors: dict[str, int] = field(default_factory=partial(defaultdict, int))
    failovers: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    request_duration: Histogram = field(default_factory=Histogram)
    time_to_first_token: Histogram = field(default_factory=Histogram)
    token_gap: Histogram = field(default_factory=partial(Histogram, SHORT_BOUNDS))
    #: By priority class.
    queue_waits: dict[str, Histogram] = field(default_factory=partial(defaultdict, Histogram))
    #: By the route that sent them here.
    routed: dict[str, int] = field(default_factory=partial(defaultdict, int))


class RequestCounts:
    def __init__(self) -> None:
        self.by_model: dict[str, ModelCounts] = {}
        #: For requests that name no model that is served, so that no client can make a series.
        self.unrouted = ModelCounts("")

    def keep(self, models: Iterable[str], routes: Container[str]) -> None:
        """Count for these models and routes from now on, and forget all others."""
        self.by_model = {model: self.by_model.get(model) or ModelCounts(model) for model in models}
        for counts in self.by_model.values():
            for route in [route for route in counts.routed if route not in routes]:
                del counts.routed[route]

    def metrics(self) -> Iterator[Metric]:
        served = self.by_model.values()
        every = [*served, self.unrouted]
        yield counter(
            "corral_requests_total",
            "Inference requests that have ended.",
            ("model", "route", "status"),
            {(one.model, route, str(status)): n for one in every for (route, status), n in one.requests.items()},
        )
        yield counter(
            "corral_request_errors_total",
            "Those that ended in an error, by its code.",
            ("model", "code"),
            {(one.model, code): n for one in every for code, n in one.errors.items()},
        )
        yield histogram(
            "corral_queue_wait_seconds",
            "How long requests waited for a worker, of those that had to.",
            ("model", "priority"),
            {(one.model, priority): waits for one in served for priority, waits in one.queue_waits.items()},
        )
        yield counter(
            "corral_route_requests_total",
            "Requests that a route has sent to a model.",
            ("route", "model"),
            {(route, one.model): n for one in served for route, n in one.routed.items()},
        )
        for name, help in _TOTALS.items():
            yield counter(f"corral_{name}_total", help, ("model",), {(m.model,): getattr(m, name) for m in served})
        for name, help in _TIMES.items():
            yield histogram(f"corral_{name}_seconds", help, ("model",), {(m.model,): getattr(m, name) for m in served})
