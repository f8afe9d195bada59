"""Errors whose message is meant for the operator or the client."""


class StartupError(Exception):
    """The worker cannot start."""


class EngineFailed(Exception):
    """The worker served, and can no longer."""


class InvalidRequest(ValueError):
    """The request is malformed. The message names the field."""


class QueueFull(Exception):
    """The request is valid, but the worker has no capacity for it now."""


def describe(error: BaseException) -> str:
    """Format an error as one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, StartupError | EngineFailed) else f"{type(error).__name__}: {text}"
