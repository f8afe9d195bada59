"""Where the control plane is, and where it can find this worker."""

import ipaddress
import socket
from urllib.parse import urlsplit


def control_plane_url(given: str) -> str:
    """Raises `ValueError`, which does not quote the URL: it may hold a secret."""
    given = given.strip()
    try:
        parts = urlsplit(given if "://" in given else f"http://{given}")
        reachable = parts.hostname and parts.port != 0 and parts.hostname.encode("idna") and " " not in given
    except ValueError:
        reachable = False
    if not reachable or parts.scheme not in ("http", "https"):
        raise ValueError("it must be an HTTP URL, such as http://127.0.0.1:30000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("it must have no credentials, query or fragment; the key goes in CORRAL_ADMIN_KEY")
    return parts.geturl().rstrip("/")


def default_advertised_url(bound: str) -> str:
    """`bound` is `host:port`. A wildcard is no address to call, so the host name stands in for it."""
    host, _, port = bound.rpartition(":")
    try:
        is_wildcard = ipaddress.ip_address(host.strip("[]")).is_unspecified
    except ValueError:
        is_wildcard = False
    return f"grpc://{socket.gethostname() if is_wildcard else host}:{port}"
