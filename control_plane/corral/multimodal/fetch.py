"""Reading an image file from a data URL, or fetching it over HTTP."""

import asyncio
import binascii
import errno
import socket
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from urllib.parse import unquote_to_bytes

import aiohttp

from corral.domain.images import ImageSettings
from corral.multimodal.base import BadImage
from corral.prompts.cancelling import stop_if_cancelled

_MAX_REDIRECTS = 3
_MAX_URL_CHARACTERS = 64 << 10
_UNQUOTE_CHUNK_BYTES = 64 << 10
_HEADERS = {"Accept": "image/png,image/jpeg,image/webp,image/*;q=0.8,*/*;q=0.5", "Accept-Encoding": "identity"}
_GLOBAL_IPV6 = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class _PrivateAddressError(OSError):
    """An OSError, so that aiohttp goes on to the host's other addresses."""


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def is_web_url(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def read_data_url(url: str, max_bytes: int) -> bytes:
    """Tolerates a wrong media type, line breaks, missing padding and the URL-safe alphabet."""
    header, comma, payload = url.encode().partition(b",")
    if not comma:
        raise BadImage("is not a complete data URL, such as data:image/png;base64,...")
    # An early bound: base64 needs four characters a byte only if every character is percent-escaped.
    if len(payload) > 4 * max_bytes:
        raise _too_large(max_bytes)
    data = _unquoted(payload) if b"%" in payload else payload
    if header.rstrip().lower().endswith(b"base64"):
        data = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        try:
            data = binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
        except binascii.Error:
            raise BadImage("is not valid base64") from None
    if len(data) > max_bytes:
        raise _too_large(max_bytes)
    return data


def _unquoted(payload: bytes) -> bytes:
    """Works in chunks to bound memory: the standard library allocates an object for each escape."""
    pieces, start = [], 0
    while start < len(payload):
        stop_if_cancelled()
        end = start + _UNQUOTE_CHUNK_BYTES
        if (escape := payload.rfind(b"%", end - 2, end)) >= 0:
            end = escape
        pieces.append(unquote_to_bytes(payload[start:end]))
        start = end
    return b"".join(pieces)


def is_public(host: str) -> bool:
    """Whether an IP address is globally routable."""
    try:
        address = ip_address(host)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        # These forms reach the IPv4 address that they hold.
        inner = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
        if inner is None and address not in _GLOBAL_IPV6:
            return False
        address = inner or address
    return address.is_global and not address.is_multicast


class Fetcher:
    """Sends nothing of the client's request but the URL, keeps no cookies, and uses no proxy."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, url: str, on_bytes: Callable[[int], None] | None = None) -> bytes:
        if len(url) > _MAX_URL_CHARACTERS:
            raise _not_fetched(f"its URL is longer than {_MAX_URL_CHARACTERS} characters")
        seconds = self._settings.image_fetch_timeout_secs
        try:
            async with asyncio.timeout(seconds):
                return await self._read(url, on_bytes)
        except TimeoutError:
            cause = f"it took more than {seconds:g} s"
        except aiohttp.TooManyRedirects:
            cause = f"it redirects more than {_MAX_REDIRECTS} times"
        except aiohttp.RedirectClientError:
            cause = "it redirects to something that is not a valid http(s) URL"
        except aiohttp.ClientConnectorDNSError:
            cause = "its host name does not resolve"
        except aiohttp.ClientSSLError:
            cause = "its server's TLS certificate or handshake is not valid"
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, _PrivateAddressError):
                message = "is at a private or local address, which needs --allow-private-image-urls"
                raise BadImage(message, "image_url_not_allowed") from None
            cause = "its server cannot be reached"
        except ValueError:
            cause = "its URL is not valid"
        except (aiohttp.ClientError, OSError):
            cause = "its server's response is malformed or cut short"
        raise _not_fetched(cause)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _read(self, url: str, on_bytes: Callable[[int], None] | None) -> bytes:
        max_bytes = self._settings.max_image_bytes
        self._session = self._session or self._new_session()
        async with self._session.get(url, max_redirects=_MAX_REDIRECTS + 1) as response:
            if response.status != 200:
                raise _not_fetched(f"its server answered {response.status}")
            if (response.content_length or 0) > max_bytes:
                raise _too_large(max_bytes)
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > max_bytes:
                    raise _too_large(max_bytes)
                if on_bytes:
                    on_bytes(len(chunk))
            return bytes(data)

    def _new_session(self) -> aiohttp.ClientSession:
        guard = None if self._settings.allow_private_image_urls else _public_socket
        return aiohttp.ClientSession(
            # Unlimited, so that a slow site does not block other fetches.
            connector=aiohttp.TCPConnector(limit=0, socket_factory=guard),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
        )


def _public_socket(target: aiohttp.AddrInfoType) -> socket.socket:
    """Checks the resolved address at connect time, so that no DNS name, IP notation or redirect bypasses it."""
    family, kind, protocol, _, address = target
    if not is_public(str(address[0])):
        raise _PrivateAddressError(errno.EACCES, "the address is not public")
    return socket.socket(family, kind, protocol)


def _not_fetched(cause: str) -> BadImage:
    return BadImage(f"could not be fetched: {cause}", "image_fetch_failed")


def _too_large(max_bytes: int) -> BadImage:
    return BadImage(f"is larger than the limit of {max_bytes} bytes (--max-image-bytes)", "image_too_large")
