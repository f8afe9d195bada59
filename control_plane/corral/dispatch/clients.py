"""The router's engine clients: one for each worker, closed once it is replaced and its last request has ended."""

import asyncio
from collections.abc import Callable

from corral.domain.workers import Endpoint
from corral.engines.base import Engine
from corral.routing.target import Target

#: Takes an endpoint and its runtime type.
Connect = Callable[[Endpoint, str], Engine]


class EngineClients:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._current: dict[Target, Engine] = {}
        #: Being a target's current client counts as one use.
        self._uses: dict[Engine, int] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def open_own(self, target: Target) -> Engine:
        """A client that shares no connection with requests. The caller must close it."""
        assert target.worker.facts
        return self._connect(target.worker.endpoint, target.worker.facts.runtime_type)

    def acquire(self, target: Target) -> Engine:
        if (engine := self._current.get(target)) is None:
            engine = self.open_own(target)
            engine.required_model = next((model.engine_name for model in target.listed_models), None)
            self._uses[engine] = 0
            if target.worker.lifecycle == "active":
                self._current[target], self._uses[engine] = engine, 1
        self._uses[engine] += 1
        return engine

    def release(self, engine: Engine) -> None:
        self._uses[engine] -= 1
        if not self._uses[engine]:
            del self._uses[engine]
            self._closing.add(task := asyncio.create_task(engine.close()))
            task.add_done_callback(self._closing.discard)

    def retire(self, target: Target) -> None:
        """Later requests get a new client. Running ones keep theirs."""
        if engine := self._current.pop(target, None):
            self.release(engine)

    async def close(self) -> None:
        for target in list(self._current):
            self.retire(target)
        await asyncio.gather(*self._closing)
