"""Any OpenAI-compatible server over HTTP."""

import re
import secrets
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from corral.domain.engine_errors import BadResponse, EngineError, TransportError, Unsupported
from corral.domain.engine_reports import EngineInfo, RankLoad, Vitals
from corral.domain.workers import Endpoint, EngineModel
from corral.engines.base import Engine
from corral.engines.fields import positive_int
from corral.transport.http1 import Response
from corral.transport.http1_pool import Connections
from corral.transport.tls import SYSTEM_TLS, ClientTls

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

T = TypeVar("T")

MAX_RESPONSE_BYTES = 256 << 20
_MAX_PROBE_BYTES = 4 << 20
_MAX_GAUGE = 1e12
_SAFE_IN_PATH = "/%:@!$&'()*+,;="
_ABSENT = (404, 405)
# Any answer will do, and a 404 costs an engine nothing, where its health route may generate a token.
_PING_PATH = "/corral-ping"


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
    """The connections to all HTTP workers, and the TLS settings for workers of both protocols."""

    def __init__(self, health_path: str = "/health", tls: ClientTls = SYSTEM_TLS) -> None:
        self.tls = tls
        self.health_path = health_path
        #: Added to every request's Via header, so that this process detects a routing loop.
        self.via = f"1.1 corral-{secrets.token_hex(8)}"
        self.connections = Connections(tls)

    async def close(self) -> None:
        self.connections.close()


class HttpEngine(Engine):
    takes_token_ids = False
    #: Values of `owned_by` in /v1/models that identify this engine.
    owners: ClassVar[tuple[str, ...]] = ()
    #: The names in /metrics of its KV cache's use, and of its running and waiting requests.
    gauges: ClassVar[tuple[str, str, str] | None] = None
    #: The names in /metrics of the counters that rise as it works.
    counters: ClassVar[tuple[str, ...]] = ()
    flush_path: ClassVar[str] = "/flush_cache"
    token_routes: ClassVar[TokenRoutes | None] = None

    def __init__(self, endpoint: Endpoint, pool: HttpPool) -> None:
        super().__init__(endpoint)
        self._pool = pool
        address = endpoint.address
        host = address.url.partition("://")[2].partition("/")[0]
        key = f"authorization: Bearer {endpoint.api_key}\r\n" if endpoint.api_key else ""
        self._prefix = quote(address.path, safe=_SAFE_IN_PATH)
        self._own_headers = f"host: {host}\r\naccept-encoding: identity\r\n{key}"
        self._ping = f"GET {self._prefix}{_PING_PATH} HTTP/1.1\r\n{self._own_headers}\r\n".encode()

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

    async def count_cache_tokens(self, metrics: bytes) -> int | None:
        """The size of one rank's KV cache, if the engine says."""
        return None

    async def read_vitals(self) -> Vitals:
        gauges, capacity = await self._read_metrics()
        usage, running, waiting = ([*chain(*gauge.values())] for gauge in gauges)
        return Vitals(
            kv_usage=fmean(usage) if usage else None,
            kv_tokens=capacity or None,
            running=round(sum(running)) if running else None,
            waiting=round(sum(waiting)) if waiting else None,
        )

    async def read_loads(self) -> list[RankLoad]:
        (gauges, capacity), loads = await self._read_metrics(), []
        for rank in gauges[1]:
            shares, running, waiting = (gauge.get(rank, []) for gauge in gauges)
            usage = fmean(shares or [0])
            load = RankLoad(
                dp_rank=rank,
                num_running_reqs=round(sum(running)),
                num_waiting_reqs=round(sum(waiting)),
                num_total_reqs=round(sum(running + waiting)),
                num_used_tokens=round(usage * capacity),
                max_total_num_tokens=capacity,
                token_usage=usage,
            )
            loads.append(load)
        return loads

    async def read_progress(self) -> Hashable | None:
        if not (self.gauges and self.counters):
            return None
        metrics = await self._get("/metrics") or b""
        counts = [sample.value for name in self.counters for sample in read_samples(metrics, name)]
        # The cache fills as a long prompt is read, before any token is counted.
        return (*counts, *chain(*_gauge(metrics, self.gauges[0]).values())) if counts else None

    async def flush_cache(self) -> None:
        if (body := await self._ask("POST", self.flush_path, {})) is None:
            raise Unsupported(f"It cannot flush its cache: it has no {self.flush_path}")
        # vLLM answers 200 either way. SGLang, and older releases of vLLM, send no JSON.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if msgspec.json.decode(body, type=dict[str, Any]).get("success") is False:
                raise EngineError("it refused, as it does while requests are in flight")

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
            raise BadResponse(f"/v1/models is not an OpenAI model list: {error}") from None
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

    async def forward(self, target: str, body: bytes, headers: dict[str, str]) -> Response:
        return await self._send("POST", target, body, headers)

    async def _send(self, method: str, target: str, body: bytes, headers: dict[str, str]) -> Response:
        headers["via"] = f"{headers['via']}, {self._pool.via}" if "via" in headers else self._pool.via
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        length = f"content-length: {len(body)}\r\n" if method == "POST" else ""
        head = f"{method} {self._prefix}{target} HTTP/1.1\r\n{lines}{self._own_headers}{length}\r\n"
        ping = None if method == "GET" else self._ping
        return await self._pool.connections.request(self.endpoint.address, head.encode(), body, ping)

    async def _read_metrics(self) -> tuple[list[dict[int, list[float]]], int]:
        """The gauges, and the cache's size or 0."""
        if self.gauges is None:
            return [{}, {}, {}], 0
        metrics = await self._get("/metrics") or b""
        return [_gauge(metrics, name) for name in self.gauges], await self.count_cache_tokens(metrics) or 0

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
            raise BadResponse(f"its answer to {path} has no {name}") from None

    async def _get(self, path: str) -> bytes | None:
        return await self._ask("GET", path, None)

    async def _ask(self, method: str, path: str, request: dict[str, Any] | None) -> bytes | None:
        """None if there is no such route."""
        sent = b"" if request is None else msgspec.json.encode(request)
        headers = {"content-type": "application/json"} if sent else {}
        response = await self._send(method, quote(path, safe=_SAFE_IN_PATH + "?"), sent, headers)
        status, location = response.status, response.header(b"location")
        try:
            body = await response.read(MAX_RESPONSE_BYTES if sent else _MAX_PROBE_BYTES)
        except BadResponse as error:
            raise BadResponse(f"{method} {path}: {error.message}") from None
        finally:
            response.release()
        if status in _ABSENT:
            return None
        if status >= 300:
            said = self.quote((location or body).decode(errors="replace"))
            raise EngineError(f"{method} {path} answered {status}" + (f": {said}" if said else ""), status=status)
        return body


def _gauge(metrics: bytes, name: str) -> dict[int, list[float]]:
    """Its value under each set of labels, by rank. Without a `dp_rank` label, that is 0."""
    values: dict[int, list[float]] = {}
    for sample in read_samples(metrics, name):
        if 0 <= sample.value < _MAX_GAUGE:
            values.setdefault(whole_number(sample.labels.get("dp_rank", "")), []).append(sample.value)
    return values


def read_samples(metrics: bytes, name: str) -> Iterator["Sample"]:
    """One metric of a Prometheus page. Only its own lines are parsed, since a whole page would take too long."""
    from prometheus_client.parser import text_string_to_metric_families  # late, to keep start-up quick

    for line in re.findall(rb"^%b[{ ].{1,8192}$" % name.encode(), metrics, re.MULTILINE):
        with suppress(ValueError):
            yield from (sample for family in text_string_to_metric_families(line.decode()) for sample in family.samples)


def whole_number(label: str) -> int:
    return int(label) if label.isdecimal() and len(label) <= 10 else 0
