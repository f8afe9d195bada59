"""What a router tells the control plane besides its traffic."""

from collections.abc import Sequence
from typing import Protocol

from corral.domain.workers import Worker
from corral.engines.base import EngineInfo


class Incidents(Protocol):
    """These are called on a request's path, so none may wait."""

    def circuit_opened(self, worker: Worker, cause: str) -> None: ...

    def circuit_closed(self, worker: Worker) -> None: ...

    def request_blocked(self, fingerprint: str, secs: float, request_id: str, dead: Sequence[Worker]) -> None: ...

    def engine_described(self, worker: Worker, info: EngineInfo) -> None: ...
