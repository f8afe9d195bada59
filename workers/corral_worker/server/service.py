"""The gRPC services. The methods left out answer UNIMPLEMENTED."""

import contextlib
import logging
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeAlias

import grpc
from smg_grpc_proto.generated import common_pb2, tokenspeed_encoder_pb2_grpc, tokenspeed_scheduler_pb2_grpc
from smg_grpc_proto.generated import tokenspeed_encoder_pb2 as encoder_pb
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_common.logs import fields
from corral_protos import worker_admin_pb2 as admin_pb
from corral_protos import worker_admin_pb2_grpc
from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.server import reports
from corral_worker.server.calls import CallFailed, failure_of
from corral_worker.server.health import Health
from corral_worker.server.roles.base import Exchange
from corral_worker.server.roles.encode import Encode
from corral_worker.server.shared_memory import SharedFiles
from corral_worker.server.tokenizer import split_archive
from corral_worker.server.trail import Trail
from corral_worker.server.worker import Worker

if TYPE_CHECKING:
    from corral_worker.server.metrics import CallMetrics

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Services(
    tokenspeed_scheduler_pb2_grpc.TokenSpeedSchedulerServicer,
    tokenspeed_encoder_pb2_grpc.TokenSpeedEncoderServicer,
    worker_admin_pb2_grpc.WorkerAdminServicer,
):
    def __init__(self, health: Health) -> None:
        self.worker: Worker | None = None
        self.metrics: CallMetrics | None = None
        self._health = health
        self._started = datetime.now(UTC)

    def add_to(self, server: grpc.aio.Server) -> None:
        tokenspeed_scheduler_pb2_grpc.add_TokenSpeedSchedulerServicer_to_server(self, server)
        tokenspeed_encoder_pb2_grpc.add_TokenSpeedEncoderServicer_to_server(self, server)
        worker_admin_pb2_grpc.add_WorkerAdminServicer_to_server(self, server)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        # Not a generator, because gRPC would leave a cancelled one suspended, with its request running.
        async with self._serving(request.mm_inputs, context) as (worker, files, trail):
            if isinstance(worker.role, Encode):
                raise CallFailed(grpc.StatusCode.UNIMPLEMENTED, "an encode worker does not generate")
            choices = 1 if worker.settings.role == "prefill" else request.sampling_params.n or 1
            with worker.calls.open(request.request_id, choices, trail) as call:
                await worker.role.generate(Exchange(call, request, files, context.write))

    async def Encode(self, request: encoder_pb.EncodeRequest, context: Context) -> encoder_pb.EncodeResponse:
        async with self._serving(request.mm_inputs, context) as (worker, _, trail):
            if not isinstance(worker.role, Encode):
                raise CallFailed(grpc.StatusCode.UNIMPLEMENTED, f"a {worker.settings.role} worker takes no Encode")
            await worker.role.accept(request, trail)
        return encoder_pb.EncodeResponse(accepted=True)

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        found = (await self._loaded(context)).calls.abort(request.request_id)
        return pb.AbortResponse(success=found, message="aborted" if found else "no such request")

    async def HealthCheck(self, request: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=self._health.serving, message=self._health.message)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        worker = await self._loaded(context)
        return reports.model_info(worker.settings, worker.model)

    async def GetServerInfo(self, request: pb.GetServerInfoRequest, context: Context) -> pb.GetServerInfoResponse:
        worker = await self._loaded(context)
        return reports.server_info(worker.settings, worker.model, worker.load(), self._started)

    async def GetLoads(self, request: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        worker = await self._loaded(context)
        if request.dp_rank:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "dp_rank must be 0: there is one rank")
        return reports.loads(worker.settings, worker.model, worker.load())

    async def GetTokenizer(self, request: common_pb2.GetTokenizerRequest, context: Context) -> None:
        model = (await self._loaded(context)).model
        if model.tokenizer_archive is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"model {model.path} has no tokenizer files")
        for chunk in split_archive(model.tokenizer_archive):
            await context.write(chunk)

    async def FlushCache(
        self, request: common_pb2.FlushCacheRequest, context: Context
    ) -> common_pb2.FlushCacheResponse:
        (await self._loaded(context)).flush_caches()
        return common_pb2.FlushCacheResponse(success=True, message="flushed")

    async def SubscribeKvEvents(self, request: common_pb2.SubscribeKvEventsRequest, context: Context) -> None:
        worker = await self._loaded(context)
        if worker.model.engine is None:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "an encode worker has no KV cache")
        with worker.kv_events.subscribe() as (snapshot, changes):
            for chunk in snapshot:
                await context.write(chunk)
            while batch := await changes.get():
                await context.write(batch)
        await context.abort(grpc.StatusCode.DATA_LOSS, "this subscriber fell too far behind; subscribe again")

    async def ListRecords(self, request: admin_pb.ListRecordsRequest, context: Context) -> admin_pb.ListRecordsResponse:
        return admin_pb.ListRecordsResponse(records=(await self._loaded(context)).calls.records(request.id_prefix))

    async def GetHoldings(self, request: admin_pb.GetHoldingsRequest, context: Context) -> admin_pb.Holdings:
        return (await self._loaded(context)).holdings()

    @contextlib.asynccontextmanager
    async def _serving(
        self, inputs: pb.MultimodalInputs, context: Context
    ) -> AsyncIterator[tuple[Worker, SharedFiles, Trail]]:
        """Turns the block's error into a status. The request's shared files are gone before the caller hears."""
        files, trail = SharedFiles(inputs), Trail(context.invocation_metadata() or (), self.metrics)
        try:
            try:
                if self.worker is None or not self._health.serving:
                    raise CallFailed(grpc.StatusCode.UNAVAILABLE, self._health.message)
                yield self.worker, files, trail
            finally:
                files.remove()
        except grpc.aio.BaseError:  # the client has left, and can be told nothing
            raise
        except Exception as error:
            if not isinstance(error, CallFailed | InvalidRequest | QueueFull):
                log.exception("a request failed", extra=fields(request_id=trail.request_id))
            failure = failure_of(error)
            await context.abort(failure.code, str(failure))

    async def _loaded(self, context: Context) -> Worker:
        if self.worker is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, self._health.message)
        return self.worker
