"""Any OpenAI-compatible server over HTTP."""

import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from corral.domain.workers import Endpoint, EngineModel
from corral.engines.base import (
    BadAnswer,
    Engine,
    EngineError,
    EngineInfo,
    RankLoad,
    TransportError,
    Unsupported,
    Vitals,
    positive_int,
)

T = TypeVar("T")

MAX_ANSWER_BYTES = 256 << 20
_MAX_PROBE_BYTES = 4 << 20
_CONNECT_TIMEOUT_SECS = 5
_ABSENT = (404, 405)


class ListedModel(Struct):
    """An entry of /v1/models. Servers agree only on the id."""

    id: str
    owned_by: Any = None
    max_model_len: Any = None
    aliases: Any = None
    meta: Any = None


class _ModelList(Struct):
    data: list[ListedModel] | None


class TokenRoutes(NamedTuple):
    """Where an engine has /tokenize and /detokenize, and the names of their fields."""

    prefix: str
    text: str
    add_special_tokens: str
    detokenized: str


class HttpPool:
    """The connections to all HTTP workers."""

    def __init__(self, health_path: str = "/health") -> None:
        self.health_path = health_path
        #: Marks all that this process sends, so that it knows a request of its own when one comes back.
        self.via = f"1.1 corral-{secrets.token_hex(8)}"
        # Shorter than the 5 s after which uvicorn, and so most engines, close an idle connection.
        self.kept = self._session(aiohttp.TCPConnector(limit=0, keepalive_timeout=4))
        self.fresh = self._session(aiohttp.TCPConnector(limit=0, force_close=True))

    async def close(self) -> None:
        await self.kept.close()
        await self.fresh.close()

    def _session(self, connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_SECS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity", "via": self.via},
        )


class HttpEngine(Engine):
    #: Values of `owned_by` in /v1/models that give this engine away.
    owners: ClassVar[tuple[str, ...]] = ()
    #: The names in /metrics of its KV cache's use, and of its running and waiting requests.
    gauges: ClassVar[tuple[str, str, str] | None] = None
    flush_path: ClassVar[str] = "/flush_cache"
    token_routes: ClassVar[TokenRoutes | None] = None
    #: Whether it is known to take `chat_template_kwargs`. A strict server refuses fields that OpenAI lacks.
    takes_template_variables: ClassVar[bool] = False
    #: The body's field that picks a data-parallel rank.
    rank_field: ClassVar[str | None] = None

    def __init__(self, endpoint: Endpoint, pool: HttpPool) -> None:
        super().__init__(endpoint)
        self._pool = pool
        self._base_url = endpoint.address.url
        self._auth = {"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}

    async def version(self) -> str | None:
        """Asked on a route that only this engine has, so an answer also identifies it."""
        return None

    async def check_health(self) -> None:
        health_path = self._pool.health_path
        if await self._get(health_path) is None and await self._get("/v1/models") is None:
            raise EngineError(f"it has neither {health_path} nor /v1/models", status=404)

    async def describe(self) -> EngineInfo:
        return EngineInfo(await self.describe_models(), await self.version())

    async def describe_models(self) -> tuple[EngineModel, ...]:
        return tuple({entry.id: self.to_model(entry) for entry in await self.list_models()}.values())

    async def count_ranks(self) -> int | None:
        return None

    async def read_vitals(self) -> Vitals:
        if self.gauges is None:
            return Vitals()
        metrics = await self._get("/metrics") or b""
        usage, running, waiting = (_gauge(metrics, name) for name in self.gauges)
        return Vitals(
            kv_usage=sum(usage) / len(usage) if usage else None,
            running=round(sum(running)) if running else None,
            waiting=round(sum(waiting)) if waiting else None,
        )

    async def read_loads(self) -> list[RankLoad]:
        vitals = await self.read_vitals()
        if vitals.running is None:
            return []
        usage, capacity = vitals.kv_usage or 0.0, vitals.kv_tokens or 0
        load = RankLoad(
            num_running_reqs=vitals.running,
            num_waiting_reqs=vitals.waiting or 0,
            num_total_reqs=vitals.running + (vitals.waiting or 0),
            num_used_tokens=round(usage * capacity),
            max_total_num_tokens=capacity,
            token_usage=usage,
        )
        return [load]

    async def flush_cache(self) -> None:
        if await self._ask("POST", self.flush_path, {}) is None:
            raise Unsupported(f"It cannot flush its cache: it has no {self.flush_path}")

    async def tokenize(self, model: str, text: str, *, add_special_tokens: bool) -> list[int]:
        routes = self._require_token_routes()
        request = {"model": model, routes.text: text, routes.add_special_tokens: add_special_tokens}
        return await self._ask_field(f"{routes.prefix}/tokenize", request, "tokens", list[int])

    async def detokenize(self, model: str, ids: list[int]) -> str:
        routes = self._require_token_routes()
        request = {"model": model, "tokens": ids}
        return await self._ask_field(f"{routes.prefix}/detokenize", request, routes.detokenized, str)

    async def close(self) -> None:
        """The connections belong to the pool."""

    async def list_models(self) -> list[ListedModel]:
        body = await self._get("/v1/models")
        if body is None:
            return []
        try:
            entries = msgspec.json.decode(body, type=_ModelList).data or []
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadAnswer(f"/v1/models is not an OpenAI model list: {error}") from None
        return [entry for entry in entries if entry.id and entry.id.isprintable()]

    def to_model(self, entry: ListedModel) -> EngineModel:
        return EngineModel(entry.id, context_length=positive_int(entry.max_model_len))

    async def get_object(self, path: str) -> dict[str, Any]:
        """The JSON object at an optional route; empty if the route gives anything else."""
        try:
            return msgspec.json.decode(await self._get(path) or b"{}", type=dict[str, Any])
        except TransportError:
            raise
        except (EngineError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return {}

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        """The caller reads the response under `transport_errors`, and must close it."""
        via = ", ".join(filter(None, [headers.get("via"), self._pool.via]))
        with self.transport_errors():
            return await self._send("POST", path, body, {**headers, **self._auth, "via": via})

    @contextmanager
    def transport_errors(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientError as error:
            raise TransportError(self.quote(_explain(error))) from None

    def _require_token_routes(self) -> TokenRoutes:
        if self.token_routes is None:
            message = "Corral has no tokenizer for this model: set tokenizer_path in its worker's `models`"
            raise Unsupported(message, code="tokenizer_not_found", param="model")
        return self.token_routes

    async def _ask_field(self, path: str, request: dict[str, Any], name: str, kind: type[T]) -> T:
        body = await self._ask("POST", path, request)
        if body is None:
            raise Unsupported(f"The engine has no {path}", code="tokenizer_not_found", param="model")
        try:
            return msgspec.json.decode(msgspec.json.decode(body, type=dict[str, msgspec.Raw])[name], type=kind)
        except (msgspec.DecodeError, KeyError, UnicodeDecodeError, RecursionError):
            raise BadAnswer(f"its answer to {path} has no {name}") from None

    async def _get(self, path: str) -> bytes | None:
        return await self._ask("GET", path, None)

    async def _ask(self, method: str, path: str, request: dict[str, Any] | None) -> bytes | None:
        """None if there is no such route."""
        sent = None if request is None else msgspec.json.encode(request)
        headers = self._auth | ({"content-type": "application/json"} if sent else {})
        with self.transport_errors():
            async with await self._send(method, path, sent, headers) as response:
                body = await read_body(response, MAX_ANSWER_BYTES if sent else _MAX_PROBE_BYTES)
        if response.status in _ABSENT:
            return None
        if response.status >= 300:
            said = self.quote(response.headers.get("location") or body.decode(errors="replace"))
            message = f"{method} {path} answered {response.status}" + (f": {said}" if said else "")
            raise EngineError(message, status=response.status)
        return body

    async def _send(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        url = self._base_url + path
        try:
            return await self._pool.kept.request(method, url, data=body, headers=headers, allow_redirects=False)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            # The engine may have closed the idle connection just as it was picked.
            return await self._pool.fresh.request(method, url, data=body, headers=headers, allow_redirects=False)


async def read_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > limit:
            raise BadAnswer(f"its answer to {response.url.path} is larger than {limit} bytes")
    return bytes(body)


def _gauge(metrics: bytes, name: str) -> list[float]:
    """Its value under each set of labels, such as one for each rank."""
    line = rb"^%b(?:\{.*\})? +(\d{1,12}(?:\.\d*)?(?:e-\d+)?)(?:\s|$)" % name.encode()
    return [float(value) for value in re.findall(line, metrics, re.MULTILINE)]


def _explain(error: aiohttp.ClientError) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return f"its TLS certificate was refused: {error.certificate_error}"
        case aiohttp.ClientSSLError():
            return f"the TLS handshake failed: {error.os_error}"
        case aiohttp.ClientConnectorDNSError():
            return f"the host name {error.host} does not resolve"
        case aiohttp.ClientConnectorError():
            return f"cannot connect: {os.strerror(error.errno).lower() if error.errno else error.os_error}"
        case aiohttp.ServerTimeoutError():
            return f"cannot connect within {_CONNECT_TIMEOUT_SECS} s"
        case aiohttp.ClientResponseError():
            return "it does not answer in HTTP/1.1; is the URL's scheme right?"
        case aiohttp.ClientPayloadError():
            return "the connection broke in the middle of its answer"
    return "it closed the connection without answering"
