"""One try at serving a request, on the worker that is reserved for it."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import msgspec

from corral.domain.usage import Tally
from corral.engines.base import EngineError
from corral.gateway.exchange import JSON_HEADER, Reply
from corral.gateway.request import InferenceRequest
from corral.prompts.tokenizer import Tokenizer
from corral.routing.target import Reservation

P = ParamSpec("P")
T = TypeVar("T")

# Below this, preparing a prompt takes less time than handing it to a thread.
_INLINE_BODY_BYTES = 4096
# Checking a schema is slow whatever its size.
_SLOW_FIELDS = (b'schema"', b'"tool_choice"')


@dataclass(frozen=True, slots=True)
class Attempt:
    request: InferenceRequest
    reply: Reply
    reservation: Reservation
    tally: Tally

    @property
    def tokenizer(self) -> Tokenizer:
        if self.reservation.tokenizer is None:
            raise EngineError("The worker's stored tokenizer no longer loads; resume the worker to fetch it again")
        return self.reservation.tokenizer

    @property
    def routed_header(self) -> tuple[bytes, bytes]:
        return b"x-smg-routed-worker-id", self.reservation.engine.endpoint.address.url.encode()

    async def compute(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Work that grows with the request's size, which must not hold up other requests."""
        body = self.request.body
        if len(body) <= _INLINE_BODY_BYTES and not any(field in body for field in _SLOW_FIELDS):
            return work(*args, **kwargs)
        return await asyncio.to_thread(work, *args, **kwargs)

    async def respond_json(self, document: Any) -> None:
        await self.reply.respond(200, msgspec.json.encode(document), [JSON_HEADER, self.routed_header])


async def run_all(calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest, and is raised."""
    if len(calls) == 1:
        return [await calls[0]]
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
