"""The TokenSpeedScheduler service. The methods left out answer UNIMPLEMENTED."""

import asyncio
from datetime import UTC, datetime
from typing import Any, TypeAlias

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerServicer

from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.scheduler.request import Request, Update
from corral_worker.server import reports
from corral_worker.server.health import Health
from corral_worker.server.kv_events import KvEvents
from corral_worker.server.model import LoadedModel
from corral_worker.server.requests import is_slow_to_parse, parse_request
from corral_worker.server.responses import StreamFailed
from corral_worker.server.streams import Streams
from corral_worker.server.tokenizer import split_archive
from corral_worker.settings import Settings

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class SchedulerService(TokenSpeedSchedulerServicer):
    def __init__(self, settings: Settings, health: Health, streams: Streams) -> None:
        self.model: LoadedModel | None = None
        self._settings = settings
        self._health = health
        self._streams = streams
        self._kv_events = KvEvents()
        #: The ids of calls that are being parsed on a thread, and have not been aborted.
        self._parsing: set[str] = set()
        self._started = datetime.now(UTC)

    def after_step(self, model: LoadedModel, updates: list[Update]) -> None:
        self._kv_events.publish(model.engine.take_cache_events())
        self._streams.deliver(updates)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        # Not a generator, because gRPC would leave a cancelled one suspended, with its request running.
        model = await self._loaded(context)
        try:
            parsed = await self._parse(request, model)
            if not self._health.serving:
                raise StreamFailed(grpc.StatusCode.UNAVAILABLE, self._health.message)
            with self._streams.open(model.engine, parsed) as stream:
                keep_stop = request.sampling_params.no_stop_trim
                async for response in stream.responses(chunked=request.stream, keep_stop=keep_stop):
                    await context.write(response)
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except QueueFull as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except StreamFailed as error:
            await context.abort(error.code, str(error))

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        await self._loaded(context)
        found = self._streams.abort(request.request_id) or request.request_id in self._parsing
        self._parsing.discard(request.request_id)
        return pb.AbortResponse(success=found, message="aborted" if found else "no such request")

    async def HealthCheck(self, request: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=self._health.serving, message=self._health.message)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        return reports.model_info(self._settings, await self._loaded(context))

    async def GetServerInfo(self, request: pb.GetServerInfoRequest, context: Context) -> pb.GetServerInfoResponse:
        return reports.server_info(self._settings, await self._loaded(context), self._started)

    async def GetLoads(self, request: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        model = await self._loaded(context)
        if request.dp_rank:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "dp_rank must be 0: there is one rank")
        return reports.loads(self._settings, model)

    async def GetTokenizer(self, request: common_pb2.GetTokenizerRequest, context: Context) -> None:
        model = await self._loaded(context)
        if model.tokenizer_archive is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"model {model.path} has no tokenizer files")
        for chunk in split_archive(model.tokenizer_archive):
            await context.write(chunk)

    async def FlushCache(
        self, request: common_pb2.FlushCacheRequest, context: Context
    ) -> common_pb2.FlushCacheResponse:
        engine = (await self._loaded(context)).engine
        engine.flush_cache()
        self._kv_events.publish(engine.take_cache_events())
        return common_pb2.FlushCacheResponse(success=True, message="flushed")

    async def SubscribeKvEvents(self, request: common_pb2.SubscribeKvEventsRequest, context: Context) -> None:
        await self._loaded(context)
        with self._kv_events.subscribe() as (snapshot, changes):
            for chunk in snapshot:
                await context.write(chunk)
            while batch := await changes.get():
                await context.write(batch)
        await context.abort(grpc.StatusCode.DATA_LOSS, "this subscriber fell too far behind; subscribe again")

    async def _parse(self, request: pb.GenerateRequest, model: LoadedModel) -> list[Request]:
        if not is_slow_to_parse(request):
            return parse_request(request, model)
        self._parsing.add(request.request_id)
        try:
            parsed = await asyncio.to_thread(parse_request, request, model)
            if request.request_id not in self._parsing:
                raise StreamFailed(grpc.StatusCode.ABORTED, "aborted")
            return parsed
        finally:
            self._parsing.discard(request.request_id)

    async def _loaded(self, context: Context) -> LoadedModel:
        if self.model is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, self._health.message)
        return self.model
