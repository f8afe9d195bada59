"""Finding out what listens at a URL."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from corral.domain.address import DEFAULT_PORTS, Address, ConnectionMode
from corral.domain.engine_errors import EngineError, TransportError
from corral.domain.workers import Endpoint
from corral.engines.catalog import GRPC_ENGINES, HTTP_ENGINES
from corral.engines.http import HttpEngine, HttpPool
from corral.transport.grpcio import UNIMPLEMENTED

DESCRIBE_TIMEOUT_SECS = 10.0


@asynccontextmanager
async def deadline(secs: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(secs):
            yield
    except TimeoutError:
        raise TransportError(f"no answer within {secs:g} s") from None


async def reach(endpoint: Endpoint, mode: ConnectionMode | None, pool: HttpPool, timeout_secs: float) -> Address:
    """The address, with its scheme, once the engine there is up."""
    address = endpoint.address
    if address.scheme is None:
        address = await _find_scheme(address, mode, pool, timeout_secs)
    async with deadline(timeout_secs):
        await _check(Endpoint(address, endpoint.api_key), pool)
    return address


async def identify(endpoint: Endpoint, pool: HttpPool) -> str | None:
    """The runtime type; None for a gRPC server with no service that Corral knows."""
    if endpoint.address.mode == "grpc":
        return await _healthy_grpc_engine(endpoint, pool)
    owners = [entry.owned_by for entry in await HttpEngine(endpoint, pool).list_models()]
    for runtime_type, engine in HTTP_ENGINES.items():
        if any(owner in engine.owners for owner in owners):
            return runtime_type
    for runtime_type, engine in HTTP_ENGINES.items():
        if await engine(endpoint, pool).version() is not None:
            return runtime_type
    return "generic"


async def _find_scheme(address: Address, mode: ConnectionMode | None, pool: HttpPool, secs: float) -> Address:
    candidates = [address.with_scheme(scheme) for scheme in DEFAULT_PORTS]
    failures: dict[str, list[str]] = {}
    for candidate in candidates:
        if mode not in (None, candidate.mode) or (candidate.mode == "grpc" and address.path):
            continue
        try:
            async with deadline(secs):
                # Without the key, which must not go out in plain text to what may be a TLS port.
                await _check(Endpoint(candidate), pool)
        except EngineError as error:
            # A TLS port may answer plain HTTP with a 400, and a gRPC one with a 415.
            if isinstance(error, TransportError) or error.status in (400, 415):
                failures.setdefault(error.message, []).append(str(candidate.scheme))
                continue
        return candidate
    raise TransportError("; ".join(f"{', '.join(schemes)}: {why}" for why, schemes in failures.items()))


async def _check(endpoint: Endpoint, pool: HttpPool) -> None:
    if endpoint.address.mode == "grpc":
        await _healthy_grpc_engine(endpoint, pool)
    else:
        await HttpEngine(endpoint, pool).check_health()


async def _healthy_grpc_engine(endpoint: Endpoint, pool: HttpPool) -> str | None:
    for runtime_type, engine_class in GRPC_ENGINES.items():
        try:
            async with engine_class(endpoint, tls=pool.tls) as engine:
                await engine.check_health()
            return runtime_type
        except EngineError as error:
            if error.status != UNIMPLEMENTED:
                raise
    return None
