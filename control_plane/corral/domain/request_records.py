"""What is kept of a failed or slow request. It holds nothing of the prompt, the response or a key's secret."""

from datetime import datetime

from msgspec import Struct

from corral.domain.keys import PriorityClass


class TryRecord(Struct, frozen=True):
    #: The URL of the worker that answered, or that the try failed at.
    worker: str | None
    #: Every worker that it was sent to. A disaggregated request has several.
    workers: list[str]
    model: str | None
    #: From the request's arrival.
    started_secs: float
    duration_secs: float
    status: int
    #: Its code.
    error: str | None = None
    #: Only Corral's own words, since an engine's may quote the prompt.
    reason: str | None = None


class RequestRecord(Struct, frozen=True):
    id: str
    at: datetime
    #: The caller's name.
    key: str
    priority: PriorityClass
    #: The address of the router that served it.
    router: str
    path: str
    #: The route that the client named, if it named one.
    route: str | None
    model: str | None
    status: int
    error: str | None
    duration_secs: float
    queue_secs: float
    first_token_secs: float | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    tries: list[TryRecord]
