"""Whether the worker takes requests: one fact, reported by both health services."""

from grpc_health.v1 import health, health_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["TokenSpeedScheduler"].full_name


class Health:
    def __init__(self) -> None:
        self.serving = False
        self.message = "starting"
        self.standard_service = health.aio.HealthServicer()  # type: ignore[attr-defined]

    async def set(self, serving: bool, message: str) -> None:
        self.serving, self.message = serving, message
        response = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self.standard_service.set(service, response.SERVING if serving else response.NOT_SERVING)
