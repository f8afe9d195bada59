"""The gRPC services. Methods that are not defined here return UNIMPLEMENTED."""

import contextlib
import logging
import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from grpc import StatusCode
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from smg_grpc_proto.generated import common_pb2, tokenspeed_encoder_pb2_grpc, tokenspeed_scheduler_pb2_grpc
from smg_grpc_proto.generated import tokenspeed_encoder_pb2 as encoder_pb
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_common.logs import fields
from corral_protos import worker_admin_pb2 as admin_pb
from corral_protos import worker_admin_pb2_grpc
from corral_worker.errors import InvalidRequest, QueueFull, StartupError
from corral_worker.rpc.call import Call
from corral_worker.rpc.server import Server
from corral_worker.server import info
from corral_worker.server.context import RequestContext, RequestError, RequestTracker, as_request_error
from corral_worker.server.metrics import Metrics
from corral_worker.server.worker import Worker
from corral_worker.settings import Settings
from corral_worker.sockets import join_host_port, listen_on_all, why_not_listening

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["TokenSpeedScheduler"].full_name
FAILED_PEER_TRAILER = "corral-failed-peer"
# A request may give any text as a host, but gRPC metadata must be short and printable ASCII.
_TRAILER_VALUE = re.compile(r"[!-~]{1,300}")


class Service(
    tokenspeed_scheduler_pb2_grpc.TokenSpeedSchedulerServicer,
    tokenspeed_encoder_pb2_grpc.TokenSpeedEncoderServicer,
    worker_admin_pb2_grpc.WorkerAdminServicer,
):
    def __init__(self, settings: Settings) -> None:
        self.worker: Worker | None = None  # set once the model has loaded
        self.metrics: Metrics | None = None
        self.tracker = RequestTracker(capacity=settings.max_running_requests + settings.max_waiting_requests)
        self._settings = settings
        self._health = pb.HealthCheckResponse(healthy=False, message="starting")
        self._standard_health = health.aio.HealthServicer()  # type: ignore[attr-defined]
        self._started = datetime.now(UTC)

    async def listen(self) -> tuple[Server, str]:
        """Returns the server, and its address with the port that it got."""
        host, port = self._settings.host, self._settings.port
        server = Server(self._settings.grpc_max_message_mb << 20)
        tokenspeed_scheduler_pb2_grpc.add_TokenSpeedSchedulerServicer_to_server(self, server)
        tokenspeed_encoder_pb2_grpc.add_TokenSpeedEncoderServicer_to_server(self, server)
        worker_admin_pb2_grpc.add_WorkerAdminServicer_to_server(self, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._standard_health, server)
        try:
            sockets = listen_on_all(host, port)
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot listen on {join_host_port(host, port)}: {why_not_listening(error)}") from error
        address = join_host_port(host, sockets[0].getsockname()[1])
        await server.start(sockets)
        return server, address

    async def set_health(self, healthy: bool, message: str) -> None:
        """For both `HealthCheck` and `grpc.health.v1`. An unhealthy worker admits no requests."""
        self._health = pb.HealthCheckResponse(healthy=healthy, message=message)
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE_NAME):
            await self._standard_health.set(name, statuses.SERVING if healthy else statuses.NOT_SERVING)

    def gauges(self) -> dict[str, float]:
        return {"serving": self._health.healthy} | (info.gauges(self.worker) if self.worker else {})

    async def Generate(self, request: pb.GenerateRequest, call: Call) -> None:
        async with self._handle(request, call) as (worker, ctx):
            await worker.generate(ctx, request, call)

    async def Encode(self, request: encoder_pb.EncodeRequest, call: Call) -> encoder_pb.EncodeResponse:
        async with self._handle(request, call) as (worker, ctx):
            await worker.encode(ctx, request)
        return encoder_pb.EncodeResponse(accepted=True)

    async def Abort(self, request: pb.AbortRequest, call: Call) -> pb.AbortResponse:
        await self._require_loaded(call)
        found = self.tracker.abort(request.request_id)
        return pb.AbortResponse(success=found, message="aborted" if found else "no such request")

    async def HealthCheck(self, request: pb.HealthCheckRequest, call: Call) -> pb.HealthCheckResponse:
        # Not `healthy=false`, which SMG ignores: it would list a loading worker under the model "unknown" for good.
        await self._require_loaded(call)
        return self._health

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, call: Call) -> pb.GetModelInfoResponse:
        return info.model_info(await self._require_loaded(call))

    async def GetServerInfo(self, request: pb.GetServerInfoRequest, call: Call) -> pb.GetServerInfoResponse:
        return info.server_info(await self._require_loaded(call), self._started)

    async def GetLoads(self, request: pb.GetLoadsRequest, call: Call) -> pb.GetLoadsResponse:
        worker = await self._require_loaded(call)
        if request.dp_rank:
            await call.abort(StatusCode.INVALID_ARGUMENT, "dp_rank must be 0: there is one rank")
        return info.loads(worker)

    async def GetTokenizer(self, request: common_pb2.GetTokenizerRequest, call: Call) -> None:
        model = (await self._require_loaded(call)).model
        if model.tokenizer_archive is None:
            await call.abort(StatusCode.NOT_FOUND, f"model {model.path} has no tokenizer files")
        for chunk in info.tokenizer_chunks(model.tokenizer_archive):
            await call.write(chunk)

    async def FlushCache(self, request: common_pb2.FlushCacheRequest, call: Call) -> common_pb2.FlushCacheResponse:
        (await self._require_loaded(call)).flush_caches()
        return common_pb2.FlushCacheResponse(success=True, message="flushed")

    async def SubscribeKvEvents(self, request: common_pb2.SubscribeKvEventsRequest, call: Call) -> None:
        engine = (await self._require_loaded(call)).engine
        if engine is None:
            await call.abort(StatusCode.UNIMPLEMENTED, "an encode worker has no KV cache")
        with engine.kv_events.subscribe() as (snapshot, changes):
            for chunk in snapshot:
                await call.write(chunk)
            while batch := await changes.get():
                await call.write(batch)
        await call.abort(StatusCode.DATA_LOSS, "this subscriber fell too far behind; subscribe again")

    async def ListRecords(self, request: admin_pb.ListRecordsRequest, call: Call) -> admin_pb.ListRecordsResponse:
        await self._require_loaded(call)
        records = [record for record in self.tracker.records if record.request_id.startswith(request.id_prefix)]
        return admin_pb.ListRecordsResponse(records=records)

    async def GetHoldings(self, request: admin_pb.GetHoldingsRequest, call: Call) -> admin_pb.Holdings:
        return (await self._require_loaded(call)).holdings()

    @contextlib.asynccontextmanager
    async def _handle(
        self, request: pb.GenerateRequest | encoder_pb.EncodeRequest, call: Call
    ) -> AsyncIterator[tuple[Worker, RequestContext]]:
        """Turns the block's error into a gRPC status, after removing the request's /dev/shm files."""
        ctx = RequestContext(request, self._settings.role, call.metadata, self.metrics)
        try:
            try:
                if self.worker is None or not self._health.healthy:
                    raise RequestError(StatusCode.UNAVAILABLE, self._health.message)
                yield self.worker, ctx
            finally:
                ctx.shm_files.remove()
        except Exception as error:
            if not isinstance(error, RequestError | InvalidRequest | QueueFull | MemoryError):
                log.exception("a request failed", extra=fields(request_id=ctx.client_request_id))
            failure = as_request_error(error)
            # One entry, since a client may keep only the last of repeated ones.
            peers = ",".join(filter(_TRAILER_VALUE.fullmatch, failure.failed_peers))
            await call.abort(failure.code, str(failure), ((FAILED_PEER_TRAILER, peers),) if peers else ())

    async def _require_loaded(self, call: Call) -> Worker:
        if self.worker is None:
            await call.abort(StatusCode.UNAVAILABLE, self._health.message)
        return self.worker
