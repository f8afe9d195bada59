"""What the gRPC engines share. Their protocols are near copies, so an adapter says only where its own differs."""

import asyncio
import hashlib
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain, repeat
from typing import Any, ClassVar

import grpc
import msgspec
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from msgspec.structs import replace
from smg_grpc_proto.generated import common_pb2

from corral.domain.engine_errors import (
    BadResponse,
    DeadConnection,
    EngineError,
    KeyRefused,
    ModelGone,
    NotDelivered,
    PeerFailed,
    TransportError,
    Unsupported,
)
from corral.domain.engine_reports import CacheEvent, EngineInfo, RankLoad, Vitals
from corral.domain.workers import DeferredGrammars, Endpoint, EngineModel, Handoff, PixelIntake
from corral.engines.base import Engine
from corral.engines.cache_events import read_events
from corral.engines.fields import launch_arguments, positive_int
from corral.engines.inference import EngineRequest, Feature, Finish, Logprob, PixelForm, Sampling, Tokens
from corral.engines.media.packer import Packer
from corral.transport.grpc import Channel, NoStatus, RpcFailed, StreamingMethod
from corral.transport.grpcio import (
    DEFAULT_MESSAGE_MB,
    HTTP_STATUSES,
    PROXY_CODES,
    UNIMPLEMENTED,
    explain_unreachable,
    open_channel,
)
from corral.transport.http2 import Connection
from corral.transport.tls import SYSTEM_TLS, ClientTls

_MAX_ARCHIVE_BYTES = 128 << 20
# Long enough to find that the connection is dead, and to use another.
_ABORT_TIMEOUT_SECS = 15
_CLOSE_TIMEOUT_SECS = 2
# No request waits on KV events, and a router may follow a thousand idle streams of them.
_KV_CHECK_SECS = 4
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class GrpcEngine(Engine):
    """An engine that takes and gives token ids."""

    takes_token_ids = True
    #: Its module of protobuf messages.
    messages: Any
    stub_class: ClassVar[type]
    lacks: ClassVar[tuple[Feature, ...]] = ()

    def __init__(self, endpoint: Endpoint, message_mb: int = DEFAULT_MESSAGE_MB, tls: ClientTls = SYSTEM_TLS) -> None:
        super().__init__(endpoint)
        self._message_mb = message_mb
        self._tls = tls
        self._channel = Channel(endpoint.address, verify=self._verify_model, tls=tls)
        (service,) = self.messages.DESCRIPTOR.services_by_name.values()
        self._methods: Mapping[str, MethodDescriptor] = service.methods_by_name
        self._generate = self._bind(self._methods["Generate"], self._channel)
        self._aborts: set[asyncio.Task[None]] = set()

    @abstractmethod
    def generate_request(self, request: EngineRequest) -> Any:
        """Without its images."""

    def add_images(self, message: Any, request: EngineRequest, packer: Packer) -> None:
        raise Unsupported(f"This model runs on {self.title}, which takes no images", param="messages")

    @abstractmethod
    def abort_request(self, request_id: str) -> Any: ...

    def read_version(self, server_info: Any) -> str:
        return ""

    async def version(self, server_info: Any) -> str:
        return self.read_version(server_info)

    def read_deferred_grammars(self, server_info: Any) -> DeferredGrammars | None:
        return None

    def read_max_prompt_tokens(self, info: Any) -> int | None:
        return positive_int(info.max_req_input_len)

    def read_handoff(self, server_info: Any) -> Handoff | None:
        return None

    def read_pixel_intake(self, model_info: Any, server_info: Any) -> PixelIntake:
        return PixelIntake()

    def read_model(self, info: Any) -> EngineModel:
        context_length, max_prompt = positive_int(info.max_context_length), self.read_max_prompt_tokens(info)
        if max_prompt and context_length and max_prompt >= context_length - 1:
            max_prompt = None
        return EngineModel(
            id=self.quote(info.served_model_name or info.model_path),
            context_length=context_length,
            tokenizer_path=(getattr(info, "tokenizer_path", "") or info.model_path).replace("\0", "") or None,
            sampling_defaults=_sampling_defaults(getattr(info, "default_sampling_params_json", "")),
            eos_tokens=tuple(info.eos_token_ids),
            vocab_size=positive_int(info.vocab_size),
            takes_images=getattr(info, "supports_vision", False),
            only_embeds=not getattr(info, "is_generation", True),
            max_prompt_tokens=max_prompt,
        )

    def chunk_reader(self, sampling: Sampling) -> Callable[[Any], Tokens]:
        """For the chunks of one generation."""

        def read(chunk: Any) -> Tokens:
            tokens = Tokens(chunk.token_ids[:], chunk.cached_tokens)
            if sampling.logprobs is not None:
                tokens.logprobs = _logprobs(tokens.ids, chunk.output_logprobs.token_logprobs, chunk.output_logprobs)
            if sampling.prompt_logprobs:
                given = chunk.input_logprobs
                values = [entry.value if entry.HasField("value") else None for entry in given.token_logprobs]
                tokens.prompt_logprobs = _logprobs(given.token_ids, values, given)
            return tokens

        return read

    def read_matched_stop(self, complete: Any) -> int | str | None:
        matched = complete.WhichOneof("matched_stop")
        return getattr(complete, matched) if matched else None

    def read_failed_peers(self, error: RpcFailed) -> Collection[str]:
        return ()

    async def check_health(self) -> None:
        reply = await self.ask("HealthCheck")
        if not reply.healthy:
            raise EngineError(self.quote(reply.message) or "it reports that it is unhealthy", status=503)

    async def describe(self) -> EngineInfo:
        info, server = await self.ask("GetModelInfo"), await self.server_info()
        model = replace(self.read_model(info), deferred_grammars=self.read_deferred_grammars(server))
        said = [await self.version(server), *map(launch_arguments(server).get, ("device", "kernels"))]
        version, device, kernels = (self.quote(text) or None if isinstance(text, str) else None for text in said)
        return EngineInfo(
            (model,) if model.id else (),
            version,
            device,
            kernels,
            self.read_handoff(server),
            self.read_pixel_intake(info, server),
        )

    async def count_ranks(self) -> int | None:
        return positive_int(launch_arguments(await self.server_info()).get("dp_size"))

    async def read_loads(self) -> list[RankLoad]:
        with suppress(Unsupported):
            ranks = (await self.ask("GetLoads", optional="report its load")).loads
            return [RankLoad(**{name: getattr(rank, name) for name in RankLoad.__struct_fields__}) for rank in ranks]
        return []

    async def read_vitals(self) -> Vitals:
        ranks = await self.read_loads()
        capacity = sum(rank.max_total_num_tokens for rank in ranks)
        return Vitals(
            kv_usage=sum(rank.num_used_tokens for rank in ranks) / capacity if capacity else None,
            kv_tokens=capacity or None,
            running=sum(rank.num_running_reqs for rank in ranks) if ranks else None,
            waiting=sum(rank.num_waiting_reqs for rank in ranks),
        )

    async def read_progress(self) -> Hashable | None:
        return tuple(rank.num_used_tokens for rank in await self.read_loads()) or None

    async def flush_cache(self) -> None:
        reply = await self.ask("FlushCache", common_pb2.FlushCacheRequest(), optional="flush its cache")
        if not reply.success:
            raise EngineError(self.quote(reply.message) or "it refused")

    async def fetch_tokenizer(self) -> bytes:
        archive, checksum, key = bytearray(), "", self.endpoint.api_key
        metadata = (("authorization", f"Bearer {key}"),) if key else ()
        # By grpcio, whose flow control suits a download.
        async with open_channel(self.endpoint.address, self._message_mb, self._tls) as channel:
            call = self.stub_class(channel).GetTokenizer(common_pb2.GetTokenizerRequest(), metadata=metadata)
            try:
                async for chunk in call:
                    if chunk is None:  # which is what grpcio gives for bytes that it cannot decode
                        raise _undecodable("GetTokenizer")
                    archive += chunk.data
                    checksum = chunk.sha256 or checksum
                    if len(archive) > _MAX_ARCHIVE_BYTES:
                        raise EngineError(f"the tokenizer archive is larger than {_MAX_ARCHIVE_BYTES >> 20} MiB")
            except grpc.aio.AioRpcError as error:
                connected = channel.get_state() is grpc.ChannelConnectivity.READY
                if error.code() is grpc.StatusCode.UNAVAILABLE and not connected:
                    raise TransportError(explain_unreachable(self.quote(error.details() or ""))) from None
                raise self._explained(RpcFailed(error.code(), error.details() or ""), for_client=False) from None
            finally:
                call.cancel()
        if hashlib.sha256(archive).hexdigest() != checksum.lower():
            raise EngineError("the tokenizer archive does not match its checksum")
        return bytes(archive)

    async def cache_events(self) -> AsyncGenerator[tuple[int, Iterator[CacheEvent]]]:
        if not (method := self._methods.get("SubscribeKvEvents")):
            raise Unsupported(f"{self.title} sends no KV events")
        channel = Channel(self.endpoint.address, _KV_CHECK_SECS, tls=self._tls)
        numbers: dict[int, int] = {}
        try:
            with self._rpc_errors(method), closing(self._bind(method, channel).call(b"")) as call:
                while (message := await call.read()) is not None:
                    batch = common_pb2.KvEventBatch.FromString(message)
                    if batch.load.load_only:
                        continue
                    if numbers.get(batch.dp_rank, batch.sequence_number - 1) != batch.sequence_number - 1:
                        raise BadResponse("its KV events have a gap")
                    numbers[batch.dp_rank] = batch.sequence_number
                    yield batch.dp_rank, read_events(batch)
        except EngineError as error:
            raise Unsupported(f"{self.title} sends no KV events") if error.status == UNIMPLEMENTED else error from None
        finally:
            await channel.close()

    def check_supported(self, sampling: Sampling) -> None:
        asked: dict[Feature, tuple[str, str] | None] = {
            "seed": ("seed", "a seed") if sampling.seed is not None else None,
            "min_tokens": ("min_tokens", "min_tokens") if sampling.min_tokens else None,
            "constraint": (sampling.constraint.param, "constrained output") if sampling.constraint else None,
            "prompt_logprobs": (sampling.prompt_logprobs_param, "prompt logprobs")
            if sampling.prompt_logprobs
            else None,
            "allowed_tokens": ("allowed_token_ids", "a list of tokens") if sampling.has_allowed_tokens else None,
        }
        for param, what in filter(None, map(asked.get, self.lacks)):
            raise Unsupported(
                f"This model runs on {self.title}, which does not support {what}: leave {param} out", param=param
            )

    async def generate(self, request: EngineRequest, metadata: Mapping[str, str]) -> AsyncGenerator[Tokens | Finish]:
        read_chunk, parse = self.chunk_reader(request.sampling), self.messages.GenerateResponse.FromString
        finish: Finish | None = None
        chunks: list[Tokens] = []
        pass_on = None

        def consume(messages: deque[bytes]) -> bool:
            nonlocal finish
            while messages and (pass_on or not chunks):
                response = parse(messages.popleft())
                # Engines differ in which ids `complete` repeats, so tokens are read from chunks only.
                if response.HasField("complete"):
                    finish = self._read_finish(response.complete)
                else:
                    chunks.append(read_chunk(response.chunk))
            if chunks and not (pass_on and pass_on(chunks)):
                return False
            chunks.clear()
            return True

        outgoing = self.generate_request(request)
        with ExitStack() as stack:
            if request.images:
                packer = stack.enter_context(Packer(*request.pixels or PixelForm("float32", shared=False)))
                await asyncio.to_thread(self.add_images, outgoing, request, packer)
            try:
                call = stack.enter_context(closing(self._generate.call(outgoing.SerializeToString(), metadata)))
                del outgoing
                while await call.feed(consume):
                    for tokens in chunks:
                        pass_on = request.pass_on if tokens.ids else pass_on
                        yield tokens
                    chunks.clear()
            except RpcFailed as error:
                raise self._explained(error, for_client=True) from None
            except DecodeError:
                raise BadResponse("It sent a message that is not a GenerateResponse") from None
            finally:
                if finish is None:
                    self.abort_in_background(request.request_id)
        if finish is None:
            raise TransportError("it closed the stream before its end")
        yield finish

    async def embed(self, request_id: str, ids: list[int], metadata: Mapping[str, str]) -> list[float]:
        if "Embed" not in self._methods:
            return await super().embed(request_id, ids, metadata)
        request = self.messages.EmbedRequest(request_id=request_id, tokenized=self.tokenized(ids))
        reply = await self.ask("Embed", request, optional="give embeddings", for_client=True, metadata=metadata)
        return list(reply.embedding)

    def tokenized(self, ids: list[int]) -> Any:
        return self.messages.TokenizedInput(input_ids=ids)

    async def server_info(self) -> Any:
        with suppress(Unsupported):
            return await self.ask("GetServerInfo", optional="describe itself")
        return self.messages.GetServerInfoResponse()

    async def ask(
        self,
        method: str,
        request: Any = None,
        *,
        optional: str = "",
        for_client: bool = False,
        metadata: Mapping[str, str] | None = None,
    ) -> Any:
        """`optional` says what the engine cannot do, if it lacks the method."""
        try:
            if found := self._methods.get(method):
                request = request or getattr(self.messages, f"{method}Request")()
                call = partial(self.call_unary, found, request, for_client=for_client, metadata=metadata)
                if not for_client:  # a client's request is retried by the router, which counts its tries
                    with suppress(DeadConnection):
                        return await call()
                return await call()
        except EngineError as error:
            if not (optional and error.status == UNIMPLEMENTED):
                raise
        raise self._lacks(optional)

    async def call_unary(
        self,
        method: MethodDescriptor,
        request: Any,
        *,
        for_client: bool,
        metadata: Mapping[str, str] | None = None,
        connection: Connection | None = None,
    ) -> Any:
        bound = self._bind(method, self._channel)
        with (
            self._rpc_errors(method, for_client=for_client),
            closing(bound.call(request.SerializeToString(), metadata, connection)) as call,
        ):
            message = await call.read()
            if message is None or await call.read() is not None:
                raise _undecodable(method.name)
            return GetMessageClass(method.output_type).FromString(message)

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_SECS):
                    await asyncio.gather(*self._aborts)
        finally:
            await self._channel.close()

    async def _verify_model(self, connection: Connection) -> None:
        if self.required_model is None:
            return
        method, request = self._methods["GetModelInfo"], self.messages.GetModelInfoRequest()
        try:
            info = await self.call_unary(method, request, for_client=True, connection=connection)
        except (KeyRefused, DeadConnection):
            raise
        except EngineError as error:
            raise (
                ModelGone(self.required_model) if error.status == UNIMPLEMENTED else NotDelivered(error.message)
            ) from None
        if self.read_model(info).id != self.required_model:
            raise ModelGone(self.required_model)

    def _bind(self, method: MethodDescriptor, channel: Channel) -> StreamingMethod:
        path = f"/{method.containing_service.full_name}/{method.name}"
        return StreamingMethod(self.endpoint, path, self._message_mb << 20, channel)

    def _read_finish(self, complete: Any) -> Finish:
        reason = "stop" if complete.finish_reason == "stop_word" else complete.finish_reason
        if reason not in ("stop", "length"):
            raise EngineError(f"it ended the request with the reason {reason[:40]!r}")
        matched, transfer = self.read_matched_stop(complete), getattr(complete, "kv_transfer_params_json", "")
        return Finish(reason, complete.completion_tokens, matched, complete.cached_tokens, transfer or None)

    def abort_in_background(self, request_id: str) -> None:
        async def abort() -> None:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self.ask("Abort", self.abort_request(request_id)), _ABORT_TIMEOUT_SECS)

        task = asyncio.create_task(abort())
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    @contextmanager
    def _rpc_errors(self, method: MethodDescriptor, *, for_client: bool = False) -> Iterator[None]:
        try:
            yield
        except RpcFailed as error:
            raise self._explained(error, for_client=for_client) from None
        except NoStatus as error:
            if code := PROXY_CODES.get(error.http_status):
                raise self._explained(RpcFailed(code, error.message), for_client=for_client) from None
            raise
        except DecodeError:
            raise _undecodable(method.name) from None

    def _explained(self, error: RpcFailed, *, for_client: bool) -> EngineError:
        code, details = error.code, self.quote(error.details or error.code.name)
        if for_client and code is grpc.StatusCode.UNAUTHENTICATED:
            return KeyRefused()
        if code is grpc.StatusCode.ABORTED:
            return PeerFailed(details, self.read_failed_peers(error))
        # gRPC has one code for overload and for a message that is too large, so only its own text tells them apart.
        if for_client and code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            advice = "send fewer or smaller images, or raise --grpc-max-message-mb on the router and the worker"
            return EngineError(f"{details}: {advice}", status=400, code="request_too_large")
        status = HTTP_STATUSES.get(code, 502)
        return EngineError(details, status=status, code="bad_request" if status == 400 else None)


def _undecodable(method: str) -> BadResponse:
    return BadResponse(f"its answer to {method} is not that method's message")


def _logprobs(ids: Any, values: Any, given: Any) -> list[Logprob]:
    rows = [list(zip(row.token_ids, row.values, strict=False)) for row in given.top_logprobs]
    padded = chain(rows, repeat([]))
    return [Logprob(*entry) for entry in zip(ids, values, padded, strict=False)]


def _sampling_defaults(text: str) -> dict[str, float]:
    try:
        given = msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError:
        return {}
    return {name: given[name] for name in _SAMPLING_DEFAULTS if isinstance(given.get(name), int | float)}
