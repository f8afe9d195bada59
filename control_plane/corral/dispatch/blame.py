"""Which failures count against which workers' circuits. Many are known only once a retry has succeeded or failed."""

from collections.abc import Iterable

from corral.domain.engine_errors import EngineError
from corral.routing.target import Target


class Blame:
    """The open questions of one request, over all its tries."""

    def __init__(self) -> None:
        #: Errors that the request itself may have caused.
        self.faults: list[tuple[Target, EngineError]] = []
        #: Each with its sender and its receiver, either of which may be at fault.
        self.failed_transfers: list[tuple[Target, Target, EngineError]] = []
        #: The canaries that turned the request down. That is their error only if another worker then answers.
        self.refusing_canaries: list[Target] = []
        #: Whether some worker failed after its output had begun.
        self.failed_mid_stream = False

    def confirm_faults(self) -> None:
        """The request is sound, so its earlier errors count against their workers."""
        for target, error in self.faults:
            target.record_failure(error)
        self.faults.clear()
        while self.refusing_canaries:
            self.refusing_canaries.pop().refusals_total += 1

    def record_success(self, used: Iterable[Target]) -> None:
        """Of a failed transfer's two workers, the one that the successful retry did not use is blamed."""
        self.confirm_faults()
        used = set(used)
        for sender, receiver, error in self.failed_transfers:
            for target in {sender, receiver} - used:
                target.record_failure(error)
        self.failed_transfers.clear()

    def record_giving_up(self) -> None:
        # A request that fails at several workers is at fault itself. With one failure, only its worker is known.
        self.refusing_canaries.clear()
        if len({target for target, _ in self.faults}) == 1:
            self.confirm_faults()
        # No retry succeeded, so blame each failed transfer's sender.
        for sender, error in {sender: error for sender, _, error in self.failed_transfers}.items():
            sender.record_failure(error)
