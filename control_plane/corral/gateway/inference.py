"""One client's request, and each try at serving it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import msgspec

from corral.engines.base import EngineError
from corral.gateway.exchange import JSON_HEADER, Reply
from corral.gateway.generating.prompts import ALWAYS_TOKENIZED_CHARACTERS, PromptReader
from corral.gateway.image_desk import RequestImages
from corral.gateway.request import ESCAPED_LETTER, InferenceRequest
from corral.gateway.threads import run_by_size
from corral.routing.leg import Leg
from corral.routing.plan import Plan
from corral.routing.route import Reading
from corral.telemetry.trail import Trail

if TYPE_CHECKING:
    from corral.gateway.generating.answer import Answer

P = ParamSpec("P")
T = TypeVar("T")

# Below this, preparing a prompt takes less time than handing it to a thread.
_INLINE_BODY_BYTES = 4096
# Deep nesting is slow to write out.
_INLINE_BRACKETS = 128
# Checking one object of a schema takes as long as tokenizing this many bytes.
_SCHEMA_OBJECT_BYTES = 256
_SCHEMA_FIELDS = (b'schema"', b'"tool_choice"', b'"json_object"')
# Past this, size alone makes a request one of the slow ones.
_SEARCHED_BODY_BYTES = 256 << 10
_PROMPT_FIELDS = {"/v1/embeddings": "input", "/generate": "text"}
_CHATS = ("/v1/chat/completions", "/v1/messages")


@dataclass(slots=True)
class Inference:
    request: InferenceRequest
    reply: Reply
    images: RequestImages
    #: What gRPC workers have generated so far, which outlives any one of them.
    answer: "Answer | None" = None

    def can_go_on(self) -> bool:
        """At another worker."""
        return not self.reply.begun or (self.answer is not None and self.answer.can_go_on)

    async def prompt_reader(self, reading: Reading) -> PromptReader:
        """With the images of a chat loaded."""
        model, tokenizer, max_tiles = reading
        if tokenizer is None:
            raise EngineError("The worker's stored tokenizer no longer loads; resume the worker to fetch it again")
        await self.check_text(reading)
        if self.request.path != "/v1/chat/completions" or not self.request.may_have_images:
            return PromptReader(model, tokenizer)
        self.request.check_size(is_decoded=True)
        return PromptReader(model, tokenizer, await self.images.load(self.request.body, model, tokenizer, max_tiles))

    async def check_text(self, reading: Reading) -> None:
        """Before the body is decoded: with one emoji, each copy of a text takes four bytes for every character."""
        request = self.request
        if len(request.body) <= ALWAYS_TOKENIZED_CHARACTERS or reading.tokenizer is None:
            return
        reader, is_chat = PromptReader(reading.model, reading.tokenizer), request.path.startswith(_CHATS)
        most = reader.max_body_characters(is_chat=is_chat)
        if len(request.body) > most and await self.compute(request.has_more_text, most):
            param = "messages" if is_chat else _PROMPT_FIELDS.get(request.path, "prompt")
            raise reader.too_long(f"The request has more than {most} characters", param)

    async def compute(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Work that grows with the request's size, which must not hold up other requests."""
        self.request.check_size(is_decoded=True)
        body = self.request.body
        size = len(body)
        if size <= _SEARCHED_BODY_BYTES and _may_have_schema(body):
            size += _SCHEMA_OBJECT_BYTES * (body.count(b"{") + body.count(b"true") + body.count(b"false"))
        elif size <= _INLINE_BODY_BYTES and body.count(b"[") + body.count(b"{") <= _INLINE_BRACKETS:
            return work(*args, **kwargs)
        return await run_by_size(size, partial(work, *args, **kwargs))


def _may_have_schema(body: bytes) -> bool:
    return any(field in body for field in _SCHEMA_FIELDS) or (b"\\" in body and bool(ESCAPED_LETTER.search(body)))


@dataclass(slots=True)
class Attempt:
    inference: Inference
    plan: Plan

    @property
    def request(self) -> InferenceRequest:
        return self.inference.request

    @property
    def leg(self) -> Leg:
        return self.plan.answering

    @property
    def trail(self) -> Trail:
        return self.plan.request.trail

    @property
    def routed_header(self) -> tuple[bytes, bytes]:
        return b"x-smg-routed-worker-id", self.plan.answering.engine.endpoint.address.url.encode()

    async def prompt_reader(self) -> PromptReader:
        return await self.inference.prompt_reader(self.plan.reading)

    async def respond_json(self, document: Any) -> None:
        await self.inference.reply.respond(200, msgspec.json.encode(document), [JSON_HEADER, self.routed_header])
