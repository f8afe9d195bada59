"""What routing knows of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from corral.routing.target import Target


@dataclass(slots=True)
class RouteRequest:
    model: str
    #: With lower-case names.
    headers: Mapping[str, str]
    #: The only models that the caller may use or hear of, if it is limited.
    allowed: Sequence[str] = ()
    may_have_images: bool = False
    #: For an encode leg, its image's hash.
    content_hash: bytes | None = None
    #: The workers that have failed it, and the kinds of worker that cannot do what it asks.
    failed: list[Target] = field(default_factory=list)
    unable: list[object] = field(default_factory=list)
    retries_left: int = 0

    def shuns(self, target: Target) -> bool:
        return target in self.failed or bool(self.unable and target.kind in self.unable)
