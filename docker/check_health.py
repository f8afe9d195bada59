#!/usr/bin/env python3
"""check-health http[s]://HOST:PORT/PATH | grpc://HOST:PORT: exit 0 if it is healthy. Proxy settings are ignored."""

import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

TIMEOUT_SECS = 5


def http_problem(address: str, path: str, *, is_tls: bool) -> str | None:
    connection = HTTPConnection(address, timeout=TIMEOUT_SECS)
    if is_tls:
        # The certificate is not for the container's own address, and nothing secret is sent.
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(address, timeout=TIMEOUT_SECS, context=context)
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
    if url.scheme == "grpc":
        sys.exit(grpc_problem(url.netloc))
    sys.exit(http_problem(url.netloc, url.path, is_tls=url.scheme == "https"))
