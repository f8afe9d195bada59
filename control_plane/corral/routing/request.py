"""What routing knows of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from corral.routing.prefixes import PromptBytes
from corral.routing.target import Rank, Target

ROUTING_KEY_HEADER = "x-smg-routing-key"
_NO_PROMPT = PromptBytes(b"")


@dataclass(slots=True)
class RouteRequest:
    model: str
    #: With lower-case names.
    headers: Mapping[str, str]
    #: The only models that the caller may use or hear of, if it is limited.
    allowed: Sequence[str] = ()
    prompt: PromptBytes = _NO_PROMPT
    may_have_images: bool = False
    #: Whether the client asked for a stream. Only then does an HTTP worker show its first token.
    streams: bool = False
    #: The client's limit on the answer's length, or 0.
    max_tokens: int = 0
    #: For an encode leg, its image's hash.
    content_hash: bytes | None = None
    #: The workers that have failed it, and the kinds of worker that do not support it.
    failed: list[Target] = field(default_factory=list)
    unsupported_by: list[object] = field(default_factory=list)
    #: Set for a try that open circuits would leave with no worker.
    ignores_circuits: bool = False
    #: Whether it may have crashed a worker.
    is_suspect: bool = False
    #: Whether it was moved off a worker that seemed to have hung.
    has_left_hung_worker: bool = False
    #: Whether a replica of a revision that has not been promoted has failed it.
    has_left_canary: bool = False
    #: False while a route has other models to try.
    may_wait_for_replica: bool = True
    retries_left: int = 0
    #: The one that the queue has chosen for its first try.
    rank: Rank | None = None
    #: False for one that only needs the tokenizer, and so takes no turn in the queue.
    runs_model: bool = True

    @property
    def routing_key(self) -> str | None:
        return self.headers.get(ROUTING_KEY_HEADER)

    def may_use(self, target: Target) -> bool:
        is_excluded = target in self.failed or bool(self.unsupported_by and target.kind in self.unsupported_by)
        return not is_excluded and (self.ignores_circuits or target.admits())
