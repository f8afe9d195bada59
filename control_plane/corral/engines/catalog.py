"""The engines that Corral knows, by runtime type. Detection tries them in the order of `Runtime`."""

from typing import get_args

from corral.domain.plugins import find_named_classes
from corral.domain.specs import Runtime
from corral.domain.workers import Endpoint
from corral.engines import adapters
from corral.engines.base import Engine
from corral.engines.grpc import GrpcEngine
from corral.engines.http import HttpEngine, HttpPool
from corral.transport.grpcio import DEFAULT_MESSAGE_MB

HTTP_ENGINES: dict[str, type[HttpEngine]] = find_named_classes(adapters.__name__, HttpEngine, get_args(Runtime))
GRPC_ENGINES: dict[str, type[GrpcEngine]] = find_named_classes(adapters.__name__, GrpcEngine, get_args(Runtime))


def connect(endpoint: Endpoint, runtime_type: str, pool: HttpPool, message_mb: int = DEFAULT_MESSAGE_MB) -> Engine:
    if endpoint.address.mode == "grpc":
        return GRPC_ENGINES[runtime_type](endpoint, message_mb, pool.tls)
    return HTTP_ENGINES.get(runtime_type, HttpEngine)(endpoint, pool)


def engine_class(endpoint: Endpoint, runtime_type: str) -> type[Engine]:
    return GRPC_ENGINES[runtime_type] if endpoint.address.mode == "grpc" else HTTP_ENGINES.get(runtime_type, HttpEngine)
