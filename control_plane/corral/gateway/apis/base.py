"""What an API is. An instance serves one request, over all its attempts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar, cast

import msgspec
from msgspec import Struct

from corral.dispatch.attempt import Attempt
from corral.domain.engine_errors import EngineError, Unsupported
from corral.domain.errors import InvalidRequest
from corral.gateway.exchange import OPENAI_ERRORS, ErrorFormat, Exchange
from corral.gateway.generation.images import RequestImages
from corral.gateway.generation.messages import image_parts
from corral.gateway.generation.output import Choice, Encoder
from corral.gateway.generation.preprocess import PreparedRequest, preprocess
from corral.gateway.generation.prompts import Preprocessor
from corral.gateway.generation.request import Chat, GenerationRequest, unsupported
from corral.gateway.generation.run import Generation
from corral.gateway.json_size import MAX_CONTAINERS
from corral.gateway.proxy import Proxy
from corral.gateway.request import ClientRequest, decode_body
from corral.routing.prefixes import PromptBytes
from corral.routing.request import RouteRequest
from corral.routing.selector import PreprocessingConfig

T = TypeVar("T", bound=Struct)

#: Fields that would change the response and that gRPC workers cannot honour, each with the values that ask for nothing.
Refusals = Mapping[str, tuple[Any, ...]]
Decoded = tuple[GenerationRequest, Callable[[PreparedRequest], Encoder[Choice]]]


class Api:
    """This base passes a request through to an HTTP worker."""

    error_format: ClassVar[ErrorFormat] = OPENAI_ERRORS
    #: Whether a request may leave the model out, where only one is served.
    is_model_optional: ClassVar[bool] = False
    #: The field that errors about the prompt name.
    prompt_field: ClassVar[str] = "prompt"
    generates: ClassVar[bool] = False
    #: False where only the tokenizer is needed. Such a request does not queue, and is in no key's usage.
    runs_model: ClassVar[bool] = True
    #: What keeps a quiet stream open. Empty where Corral cannot know that the response will be a stream of events.
    keep_alive: ClassVar[bytes] = b""

    def __init__(self, request: ClientRequest, exchange: Exchange, images: RequestImages) -> None:
        self.request, self.exchange, self.images = request, exchange, images

    @property
    def can_resume(self) -> bool:
        """Whether another worker could still give the right response."""
        return not self.exchange.begun

    async def preprocess(self, route: RouteRequest, config: PreprocessingConfig | None) -> None:
        """Gives routing the prompt. There is a `config` if all of the model's workers take token ids."""
        route.prompt, route.may_have_images = PromptBytes(self.request.prompt), self.request.may_have_images

    async def serve(self, attempt: Attempt) -> None:
        if attempt.prefill and not self.generates:
            message = f"{self.request.path} needs a regular worker, and this model's are split by role"
            raise Unsupported(message, code="unsupported_route", param="model")
        await (self.serve_grpc(attempt) if attempt.answering.engine.takes_token_ids else self.serve_http(attempt))

    async def serve_http(self, attempt: Attempt) -> None:
        await Proxy(attempt, self.request, generates=self.generates).relay(self.exchange)

    async def serve_grpc(self, attempt: Attempt) -> None:
        message = f"{self.request.path} is only passed on to HTTP workers, and this model is served over gRPC"
        raise Unsupported(message, code="unsupported_route", param="model")

    async def respond_json(self, attempt: Attempt, document: Any) -> None:
        await self.exchange.respond_json(200, document, [attempt.routed_header])

    async def preprocessor(self, config: PreprocessingConfig) -> Preprocessor:
        """Refuses a text that cannot fit before it is decoded: with one emoji, each character takes four bytes."""
        if config.tokenizer is None:
            raise EngineError("The worker's stored tokenizer no longer loads; resume the worker to fetch it again")
        request, preprocessor = self.request, Preprocessor(config.model, config.tokenizer)
        limit = preprocessor.max_body_characters(is_chat=self.prompt_field == "messages")
        if len(request.body) > limit and await request.compute(request.has_more_text, limit):
            raise preprocessor.too_long(f"The request has more than {limit} characters", self.prompt_field)
        return preprocessor

    async def load_images(
        self, decoded: GenerationRequest, preprocessor: Preprocessor, max_tiles: int | None
    ) -> Preprocessor:
        if not (self.request.may_have_images and isinstance(decoded.input, Chat)):
            return preprocessor
        parts = await self.request.compute(image_parts, decoded.input.messages)
        return replace(preprocessor, images=await self.images.load(parts, preprocessor, max_tiles))


class EngineRoute(Api):
    """An engine's own route outside /v1, where engines do not ask for a model."""

    is_model_optional = True


class EngineTokenizerRoute(EngineRoute):
    runs_model = False


class GeneratingApi(Api, ABC):
    """For gRPC workers, a subclass gives a decoder to the typed request and an encoder from deltas."""

    generates = True
    keep_alive = b": keep-alive\n\n"
    #: What gRPC workers have generated so far, which outlives any one of them, and the config that it began with.
    _begun: tuple[Generation, PreprocessingConfig] | None = None

    @staticmethod
    @abstractmethod
    def decode(body: bytes) -> Decoded:
        """The typed request, and what makes its encoder. It may run in a thread."""

    @property
    def can_resume(self) -> bool:
        return not self.exchange.begun or (self._begun is not None and self._begun[0].can_resume)

    async def preprocess(self, route: RouteRequest, config: PreprocessingConfig | None) -> None:
        if config is None or config.tokenizer is None:
            await super().preprocess(route, config)
            return
        generation = await self._begin(config)
        route.prompt, route.may_have_images = generation.prompt_bytes(), bool(generation.request.prompts[0].images)

    async def serve(self, attempt: Attempt) -> None:
        if attempt.answering.engine.takes_token_ids:
            await (await self._generation_for(attempt.selection.config)).run(attempt)
        elif self.exchange.begun:
            raise Unsupported("An HTTP worker cannot continue another worker's response")
        else:
            self._begun = None
            await self.serve_http(attempt)

    async def _generation_for(self, config: PreprocessingConfig) -> Generation:
        """The one that is under way, if a worker with this config can resume it, and else a new one."""
        if self._begun:
            generation, earlier = self._begun
            if generation.can_resume and (
                earlier.tokenizer is config.tokenizer if generation.tokens else earlier == config
            ):
                return generation
        if self.exchange.begun:
            raise Unsupported("A worker with another tokenizer cannot continue the response")
        try:
            return await self._begin(config)
        except InvalidRequest as error:
            if error.code == "context_length_exceeded":  # another worker's may be longer
                raise Unsupported(error.message, code=error.code, param=error.param, overflow=error.overflow) from None
            raise

    async def _begin(self, config: PreprocessingConfig) -> Generation:
        request, preprocessor, decoded = self.request, await self.preprocessor(config), None
        if request.may_have_images:
            decoded = await request.compute(self.decode, request.body)
            preprocessor = await self.load_images(decoded[0], preprocessor, config.max_image_tiles)

        def begin() -> Generation:
            # One job where it can be, since a decoded body that waits in a queue takes many times its size.
            wanted, new_encoder = decoded or self.decode(request.body)
            prepared = preprocess(wanted, preprocessor)
            if images := prepared.prompts[0].images:
                self.images.loader.check_copies(images, prepared.n)
            return Generation(prepared, new_encoder(prepared), self.exchange, self.images)

        self._begun = await request.compute(begin), config
        return self._begun[0]


class BodyDecoder(Generic[T]):
    """Decodes a body to a struct, and in the same pass finds the fields that must be refused."""

    def __init__(self, fields: type[T], refusals: Refusals) -> None:
        self._refusals = sorted(refusals.items())
        raw = [(name, msgspec.Raw, msgspec.Raw()) for name in refusals]
        self._all = cast(type[T], msgspec.defstruct(fields.__name__, raw, bases=(fields,), kw_only=True))
        self._refused = msgspec.defstruct("Refused", raw)

    def decode(self, body: bytes) -> T:
        # Those in strings count too, since the arguments of tool calls are decoded as well.
        if len(body) > MAX_CONTAINERS and body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
            raise InvalidRequest(f"The body has more than {MAX_CONTAINERS} brackets", code="invalid_json")
        try:
            fields = decode_body(body, self._all)
        except InvalidRequest:
            # A refused field sends the request to an HTTP worker, which may take the other fields too.
            self._refuse(decode_body(body, self._refused))
            raise
        self._refuse(fields)
        return fields

    def _refuse(self, fields: Struct) -> None:
        for name, harmless in self._refusals:
            if (raw := getattr(fields, name)) and decode_body(bytes(raw), object) not in (None, *harmless):
                raise unsupported(name, f"The field {name!r}")
