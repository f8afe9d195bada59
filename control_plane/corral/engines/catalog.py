"""The engines that Corral knows, by runtime type. Detection tries them in this order."""

from corral.domain.workers import Endpoint
from corral.engines.base import Engine
from corral.engines.channels import DEFAULT_MESSAGE_MB
from corral.engines.grpc import GrpcEngine
from corral.engines.http import HttpEngine, HttpPool
from corral.engines.llamacpp import LlamaCppHttp
from corral.engines.mlx import MlxGrpc
from corral.engines.sglang import SglangGrpc, SglangHttp
from corral.engines.tokenspeed import TokenSpeedGrpc
from corral.engines.trtllm import TrtllmGrpc
from corral.engines.vllm import VllmGrpc, VllmHttp

HTTP_ENGINES: dict[str, type[HttpEngine]] = {"vllm": VllmHttp, "sglang": SglangHttp, "llamacpp": LlamaCppHttp}
GRPC_ENGINES: dict[str, type[GrpcEngine]] = {
    "tokenspeed": TokenSpeedGrpc,
    "sglang": SglangGrpc,
    "vllm": VllmGrpc,
    "trtllm": TrtllmGrpc,
    "mlx": MlxGrpc,
}


def connect(endpoint: Endpoint, runtime_type: str, pool: HttpPool, message_mb: int = DEFAULT_MESSAGE_MB) -> Engine:
    if endpoint.address.mode == "grpc":
        return GRPC_ENGINES[runtime_type](endpoint, message_mb)
    return HTTP_ENGINES.get(runtime_type, HttpEngine)(endpoint, pool)
