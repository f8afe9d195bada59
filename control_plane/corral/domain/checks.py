"""Checks: small requests that show whether a worker can generate, and what a failed one leaves on its worker."""

from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

import re2
from msgspec import Meta, Struct

from corral.domain.decoding import Input, InvalidValue
from corral.domain.errors import CorralError

CHECK_HEADER = "x-corral-check"
MAX_CHECKS = 20
#: How long a worker may show no progress, unless its model has a `first_token_timeout_secs`.
DEFAULT_TIMEOUT_SECS = 30.0

CheckName = Annotated[str, Meta(pattern=r"^[!-~]([ -~]{0,62}[!-~])?$(?!\n)", description="Up to 64 ASCII characters.")]
_Prompt = Annotated[str, Meta(min_length=1, max_length=100_000)]
_Interval = Annotated[float, Meta(ge=0.1, le=7 * 86_400)]

#: `refused` is back-pressure. `no_majority` is a disagreement in which neither side has more votes.
FailureCode = Literal["error", "refused", "unreachable", "timeout", "empty", "wrong_answer", "disagrees", "no_majority"]


class CheckMessage(Input, frozen=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Prompt | Annotated[tuple[dict[str, Any], ...], Meta(min_length=1, max_length=16)]


class Check(Input, frozen=True, omit_defaults=True):
    """A greedy request that each of a model's workers must answer."""

    name: CheckName
    prompt: _Prompt | None = None
    messages: Annotated[tuple[CheckMessage, ...], Meta(max_length=100)] = ()
    image: Annotated[str, Meta(max_length=500_000, description="A data URL, or an http or https URL.")] | None = None
    expect: Annotated[str, Meta(max_length=2000, description="An RE2 pattern to find in the answer.")] | None = None
    compare: Literal["peers"] | None = None
    tolerance: Annotated[float, Meta(gt=0, le=100, description="How far compared logprobs may differ.")] = 0.5
    max_tokens: Annotated[int, Meta(ge=1, le=8192)] | None = None
    timeout_secs: Annotated[float, Meta(gt=0, le=3600)] | None = None
    every_secs: _Interval = 300.0

    def __post_init__(self) -> None:
        if self.prompt and self.messages:
            raise InvalidValue("messages", f"the check {self.name!r} has both prompt and messages; give one")
        if self.expect is not None:
            if not (self.prompt or self.messages):
                raise InvalidValue("expect", f"the check {self.name!r} needs a prompt or messages to answer")
            try:
                _compile(self.expect)
            except re2.error as error:
                cause = error.args[0].decode(errors="replace")
                raise InvalidValue("expect", f"not a regular expression in RE2's syntax: {cause}") from None
        if self.image is not None and not self.image.startswith(("data:image/", "http://", "https://")):
            raise InvalidValue("image", "expected a data URL of an image, or an http or https URL")

    def accepts(self, answer: str) -> bool:
        return self.expect is None or _compile(self.expect).search(answer) is not None


#: What a model that declares no checks gets.
GENERATES = Check("generates", max_tokens=4, every_secs=60)


class CheckRequest(NamedTuple):
    name: str
    model: str
    path: str
    body: bytes


class CheckResponse(NamedTuple):
    body: bytes = b""
    error: CorralError | None = None
    #: The worker that the error came from, of those that took part.
    failed_worker_id: str | None = None


class CheckFailure(Struct, frozen=True, omit_defaults=True):
    model: str
    check: str
    code: FailureCode
    #: One sentence, which names the check.
    reason: str
    prompt: str
    expected: str
    got: str


class FailingCheck(Struct, frozen=True):
    """The check that a worker last failed, until it passes again."""

    failure: CheckFailure
    since: float
    #: False where taking the worker out would do more harm, or the check itself may be wrong.
    is_quarantined: bool


@lru_cache(maxsize=256)
def _compile(pattern: str) -> Any:
    """RE2 takes linear time and bounded memory, whatever the pattern."""
    options = re2.Options()
    options.log_errors, options.max_mem = False, 1 << 20
    return re2.compile(pattern, options)
