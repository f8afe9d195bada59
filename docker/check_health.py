#!/usr/bin/env python3
"""check-health http://HOST:PORT/PATH | grpc://HOST:PORT: exit 0 if it is healthy. Proxy settings are ignored."""

import sys
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

TIMEOUT_SECS = 5


def http_problem(address: str, path: str) -> str | None:
    connection = HTTPConnection(address, timeout=TIMEOUT_SECS)
    try:
        connection.request("GET", path)
        status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        return repr(error)
    return None if status == 200 else f"status {status}"


def grpc_problem(address: str) -> str | None:
    # Only the workers' images have the health service's package.
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            status = HealthStub(channel).Check(HealthCheckRequest(), timeout=TIMEOUT_SECS).status
        except grpc.RpcError as error:
            return error.code().name
    return None if status == HealthCheckResponse.SERVING else HealthCheckResponse.ServingStatus.Name(status)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    url = urlsplit(sys.argv[1])
    sys.exit(grpc_problem(url.netloc) if url.scheme == "grpc" else http_problem(url.netloc, url.path))
