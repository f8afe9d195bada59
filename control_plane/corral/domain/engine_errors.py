"""The ways in which a call to an engine fails. Retries and circuits decide by these classes and their codes."""

from collections.abc import Collection

from corral.domain.errors import CorralError


class EngineError(CorralError):
    """A call failed. `status` is what a client should be told."""

    status = 502
    code = "worker_error"

    @property
    def is_fault(self) -> bool:
        """Whether it counts against the worker. A client's mistake or back-pressure does not."""
        return self.status >= 500 and self.status not in (501, 503)

    @property
    def is_retryable(self) -> bool:
        return self.status in (408, 429, 500, 502, 503, 504)


class TransportError(EngineError):
    """The engine could not be reached, or went away."""

    code = "worker_unreachable"
    #: How the client's error names the worker, where a request has several.
    who = "worker"


class NotDelivered(TransportError):
    """The engine cannot have begun on the request: no connection could be made, or it declined the stream."""


class DeadConnection(TransportError):
    """An open connection stopped carrying data, while new ones work. The engine may have begun on the request."""


class PeerFailed(EngineError):
    """One leg of a disaggregated request failed because of another."""

    code = "transfer_failed"

    def __init__(self, message: str, peers: Collection[str]) -> None:
        super().__init__(message)
        #: The bootstrap addresses, as host:port, of the senders that did not deliver.
        self.peers = peers


class BadResponse(EngineError):
    """The engine is up, but its response is malformed."""


class Unsupported(EngineError):
    """This kind of engine cannot do what was asked. Another kind may."""

    status = 400
    code = "unsupported_parameter"


class KeyRefused(EngineError):
    """The engine turned down a request for its key. That is the worker's key, never the client's."""

    def __init__(self) -> None:
        super().__init__("The worker refused its api_key, or wants one")


class ModelGone(EngineError):
    """Another engine has taken the worker's port."""

    status = 503
    code = "no_available_workers"

    def __init__(self, model_id: str) -> None:
        super().__init__(f"The worker no longer serves the model {model_id}, and no other could take the request")


class WorkerHung(EngineError):
    """The worker was quarantined for giving no answer, while it had the request."""

    status = 503
    code = "no_available_workers"

    def __init__(self) -> None:
        super().__init__("The worker has stopped answering, and no other could take the request")


class FirstTokenTimeout(EngineError):
    status = 504
    code = "first_token_timeout"

    def __init__(self, secs: float) -> None:
        super().__init__(f"The worker sent no first token within {secs:g} s")
