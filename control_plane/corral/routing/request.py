"""What routing knows of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from corral.engines.base import EngineError
from corral.routing.prefixes import PromptBytes
from corral.routing.target import Target
from corral.telemetry.trail import Trail

_NO_PROMPT = PromptBytes(b"")


@dataclass(slots=True)
class RouteRequest:
    model: str
    #: With lower-case names.
    headers: Mapping[str, str]
    #: The only models that the caller may use or hear of, if it is limited.
    allowed: Sequence[str] = ()
    #: As the client sent it, to recognize a request that has crashed workers.
    body: bytes = b""
    may_have_images: bool = False
    prompt: PromptBytes = _NO_PROMPT
    #: Whether the client asked for a stream. Only then does an HTTP worker show its first token.
    streams: bool = False
    #: For an encode leg, its image's hash.
    content_hash: bytes | None = None
    #: The workers that have failed it, and the kinds of worker that cannot do what it asks.
    failed: list[Target] = field(default_factory=list)
    unable: list[object] = field(default_factory=list)
    #: Each with its source and its receiver.
    failed_transfers: list[tuple[Target, Target, EngineError]] = field(default_factory=list)
    #: Errors that may be the request's own doing. They count against their workers once that is ruled out.
    faults: list[tuple[Target, EngineError]] = field(default_factory=list)
    #: Whether some worker failed in the middle of its answer.
    broke_off: bool = False
    #: Set for a try that open circuits would leave with no worker.
    ignores_circuits: bool = False
    #: Whether it may have crashed a worker.
    is_suspect: bool = False
    has_waited_for_deaths: bool = False
    #: Of the body, once that was needed.
    fingerprint: str = ""
    retries_left: int = 0
    trail: Trail = field(default_factory=Trail)

    @property
    def routing_key(self) -> str | None:
        return self.headers.get("x-smg-routing-key")

    def shuns(self, target: Target) -> bool:
        return target in self.failed or bool(self.unable and target.kind in self.unable)

    def may_use(self, target: Target) -> bool:
        return not self.shuns(target) and (self.ignores_circuits or target.admits())

    def blame_workers(self) -> None:
        for target, error in self.faults:
            target.record_failure(error)
        self.faults.clear()
