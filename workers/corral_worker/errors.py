"""Errors whose message is meant for the operator or the client."""


class StartupError(Exception):
    """The worker cannot serve."""


class InvalidRequest(ValueError):
    """The message names the field at fault."""


class QueueFull(Exception):
    """The request is fine, but there is no room for it now."""


def describe(error: BaseException) -> str:
    """Any error as one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, StartupError) else f"{type(error).__name__}: {text}"
