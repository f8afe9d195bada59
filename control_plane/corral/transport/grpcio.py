"""gRPC channels, and what their failures mean."""

import logging

import grpc
from grpc import StatusCode

from corral.domain.address import Address
from corral.transport.tls import ClientTls

DEFAULT_MESSAGE_MB = 256
UNIMPLEMENTED = 501
_OPTIONS = [
    # Otherwise a new channel inherits the reconnect back-off of an old one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    # gRPC takes this as its connect timeout.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    ("grpc.max_reconnect_backoff_ms", 1_000),
]
HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.OUT_OF_RANGE: 400,
    # SGLang's answer to a grammar that it cannot follow.
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.INTERNAL: 500,
    StatusCode.UNIMPLEMENTED: UNIMPLEMENTED,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
#: What gRPC makes of an HTTP status that comes without one of its own.
PROXY_CODES = {
    "400": StatusCode.INTERNAL,
    "401": StatusCode.UNAUTHENTICATED,
    "403": StatusCode.PERMISSION_DENIED,
    "404": StatusCode.UNIMPLEMENTED,
    **dict.fromkeys(("429", "502", "503", "504"), StatusCode.UNAVAILABLE),
}

# It logs a traceback for each answer that it cannot decode, which the caller reports already.
logging.getLogger("grpc._common").setLevel(logging.CRITICAL)


def open_channel(address: Address, message_mb: int, tls: ClientTls) -> grpc.aio.Channel:
    target = f"dns:///{address.authority}"
    options = [*_OPTIONS, *((f"grpc.max_{way}_message_length", message_mb << 20) for way in ("send", "receive"))]
    if address.scheme == "grpcs":
        return grpc.aio.secure_channel(target, tls.grpc_credentials(), options)
    return grpc.aio.insecure_channel(target, options)


def explain_unreachable(details: str) -> str:
    if "connection refused" in details.lower():
        return "cannot connect: connection refused"
    cause = details.removeprefix("failed to connect to all addresses; last error: ")
    return f"the gRPC connection failed: {cause}"
