"""POSTing JSON to an operator's URL. No error quotes the URL, which may be a secret."""

import asyncio
import hashlib
import hmac
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from urllib.parse import quote, unquote, urlsplit

import aiohttp

from corral.domain.address import is_loopback
from corral.domain.declarations import Webhook
from corral.domain.errors import CorralError

MAX_RESPONSE_BYTES = 64 << 10
_MIN_RETRY_SECS, _MAX_RETRY_SECS = 0.1, 86_400.0
# The status decides, so a body that is slow to come is not waited for.
_BODY_SECS = 2.0
_MIN_SECRET_PART = 6


class HookError(CorralError):
    code = "hook_unreachable"


@dataclass(frozen=True)
class HookResponse:
    status: int
    text: str
    retry_after_secs: float | None


async def post(hook: Webhook, secrets: Mapping[str, str], body: bytes, key: str, timeout_secs: float) -> HookResponse:
    """`secrets` has the values of its variables. Redirects are not followed."""
    if lost := [name for name in hook.variables.values() if name not in secrets]:
        message = f"the value of {lost[0]} was stored under another secret key: declare it again"
        raise HookError(message, code="secret_lost")
    url = hook.url or secrets[hook.url_env or ""]
    headers = {"Content-Type": "application/json", "Idempotency-Key": key, "Accept-Encoding": "identity"}
    if hook.secret_env:
        digest = hmac.new(secrets[hook.secret_env].encode(), body, hashlib.sha256).hexdigest()
        headers["X-Corral-Signature"] = f"sha256={digest}"
    uses_proxies = not is_loopback(urlsplit(url).hostname or "")
    deadline = asyncio.get_running_loop().time() + timeout_secs
    try:
        async with aiohttp.ClientSession(
            trust_env=uses_proxies, auto_decompress=False, timeout=aiohttp.ClientTimeout()
        ) as session:
            async with asyncio.timeout_at(deadline):
                response = await session.post(url, data=body, headers=headers, allow_redirects=False)
            async with response:
                text = await _read_start(response, deadline)
    except TimeoutError:
        raise HookError(f"{hook.shown} gave no answer within {timeout_secs:g} s", code="step_timeout") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise HookError(f"{hook.shown} could not be reached: {_cause(error)}") from None
    return HookResponse(response.status, text, _delay(response.headers.get("Retry-After")))


def secret_parts(secrets: Mapping[str, str]) -> list[str]:
    """What to mask in a hook's words. A receiver may echo only the token of a secret URL."""
    parts = list(secrets.values())
    for value in secrets.values():
        if value.lower().startswith(("http://", "https://")):
            url = urlsplit(value)
            tokens = [url.path, *url.path.split("/"), *(pair.rpartition("=")[2] for pair in url.query.split("&"))]
            parts += [token for token in tokens if len(token) >= _MIN_SECRET_PART] + [url.password or ""]
    escaped = [json.dumps(part, ensure_ascii=is_ascii)[1:-1] for part in parts for is_ascii in (True, False)]
    return [*parts, *map(unquote, parts), *map(quote, parts), *escaped, *(part.replace("/", "\\/") for part in escaped)]


async def _read_start(response: aiohttp.ClientResponse, deadline: float) -> str:
    body = b""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout_at(min(deadline, asyncio.get_running_loop().time() + _BODY_SECS)):
            while chunk := await response.content.read(MAX_RESPONSE_BYTES - len(body)):
                body += chunk
    return body.decode(errors="replace")


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed, or its certificate is not trusted"
        case aiohttp.ClientConnectorDNSError():
            return "its host name does not resolve"
        case aiohttp.ServerDisconnectedError():
            return "it closed the connection without an answer"
        case OSError(errno=int(number)):
            return os.strerror(number)
    return f"the exchange failed ({type(error).__name__})"


def _delay(retry_after: str | None) -> float | None:
    if retry_after is None:
        return None
    try:
        is_number = retry_after.replace(".", "", 1).isdecimal()
        secs = float(retry_after) if is_number else parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        secs = 1.0  # it is unreadable, but still says that the work is not done
    return min(max(secs, _MIN_RETRY_SECS), _MAX_RETRY_SECS)
