"""One try at serving a request, on the workers that are reserved for it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import msgspec

from corral.domain.usage import Tally
from corral.engines.base import EngineError
from corral.gateway.exchange import JSON_HEADER, Reply
from corral.gateway.generating.images import may_have_images
from corral.gateway.generating.prompts import PromptReader
from corral.gateway.image_desk import RequestImages
from corral.gateway.request import InferenceRequest
from corral.prompts.tokenizer import Tokenizer
from corral.routing.plan import Plan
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
    plan: Plan
    tally: Tally
    images: RequestImages

    @property
    def reservation(self) -> Reservation:
        return self.plan.answering

    @property
    def tokenizer(self) -> Tokenizer:
        if (tokenizer := self.plan.tokenizer) is None:
            raise EngineError("The worker's stored tokenizer no longer loads; resume the worker to fetch it again")
        return tokenizer

    async def prompt_reader(self) -> PromptReader:
        """With the images of a chat loaded."""
        model, body = self.reservation.model, self.request.body
        if self.request.path != "/v1/chat/completions" or not may_have_images(body):
            return PromptReader(model, self.tokenizer)
        images = await self.images.load(body, model, self.tokenizer, self.plan.max_image_tiles)
        return PromptReader(model, self.tokenizer, images)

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
