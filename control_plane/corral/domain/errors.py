"""Errors whose message is meant for the person who caused them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Overflow:
    """The sizes of a request that does not fit its model's context."""

    #: The least that it can be, if the prompt was not counted.
    prompt_tokens: int
    max_tokens: int | None
    context_length: int


class CorralError(Exception):
    status = 500
    code = "internal_error"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        status: int | None = None,
        extra: dict[str, Any] | None = None,
        overflow: Overflow | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.status = status or self.status
        self.param = param
        #: Fields that the body has beside `error`.
        self.extra = extra or {}
        self.overflow = overflow

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "code": self.code, "param": self.param}, **self.extra}


class InvalidRequest(CorralError):
    status = 400
    code = "bad_request"


class NotFound(CorralError):
    status = 404
    code = "not_found"


class Conflict(CorralError):
    status = 409
    code = "conflict"


class Unavailable(CorralError):
    status = 503
    code = "unavailable"


class Overloaded(CorralError):
    status = 429
    code = "overloaded"


class RateLimited(CorralError):
    """A key is past one of its limits."""

    status = 429
    code = "rate_limit_exceeded"


class ClientLeft(Exception):
    """The client closed its connection."""


class StartupError(Exception):
    """The process cannot start. Shown as one line."""
