"""Handing a prompt's KV cache from a prefill worker to a decode worker, over HTTP or gRPC."""

import asyncio
import random
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from corral.dispatch.attempt import Attempt
from corral.dispatch.leg import Leg
from corral.domain.engine_errors import BadResponse
from corral.domain.groups import bootstrap_address
from corral.domain.specs import MOONCAKE, NIXL
from corral.domain.workers import Worker
from corral.engines.inference import KvTransfer, Logprob, Room


class PrefillResult(NamedTuple):
    #: The client gets this count, since decode reports all that it was handed as cached.
    cached_tokens: int
    #: The `kv_transfer_params` that prefill returned.
    parameters: Any = None
    prompt_logprobs: Sequence[Logprob] = ()


RunPrefill = Callable[[KvTransfer], Coroutine[Any, Any, PrefillResult]]


def uses_rooms(prefill: Leg) -> bool:
    """With bootstrap rooms both legs run at once. With `kv_transfer_params`, prefill runs first."""
    handoff = prefill.target.worker.handoff
    return handoff is not None and handoff.style == "rooms"


def open_room(source: Leg) -> Room:
    """Engines take the room modulo their number of ranks for the rank that fills it."""
    address, ranks = bootstrap_address(source.target.worker), len(source.target.ranks)
    number = random.randrange(1, (1 << source.engine.room_bits) // ranks) * ranks + (source.rank or 0)
    return Room(address.host, address.port, number)


@asynccontextmanager
async def hand_off(
    attempt: Attempt, prefill: Leg, run_prefill: RunPrefill, choices: int = 1
) -> AsyncIterator[tuple[KvTransfer, asyncio.Future[PrefillResult]]]:
    """Runs the prefill leg. The block runs the decode leg, and gets what to tell it and prefill's result."""
    if uses_rooms(prefill):
        transfer = KvTransfer([open_room(prefill) for _ in range(choices)], prefill_rank=prefill.rank)
        async with attempt.alongside(run_prefill(transfer)) as running:
            yield transfer, running
        return
    parameters = _TransferParameters(prefill.target.worker, prefill.rank)
    result: asyncio.Future[PrefillResult] = asyncio.get_running_loop().create_future()
    with attempt.blaming(prefill):
        result.set_result(await run_prefill(KvTransfer(parameters=parameters.for_prefill)))
        for_decode = parameters.for_decode(result.result().parameters)
    yield KvTransfer(parameters=for_decode), result


class _TransferParameters:
    """vLLM's `kv_transfer_params`, for one prompt's way from prefill to decode."""

    def __init__(self, prefill: Worker, rank: int | None) -> None:
        assert prefill.handoff
        self._connector = prefill.spec.kv_connector or prefill.handoff.transport
        self._source: dict[str, Any] = {}
        self.for_prefill: dict[str, Any] = {"do_remote_decode": True, "do_remote_prefill": False}
        if self._connector == MOONCAKE:
            # Mooncake's prefill returns no parameters, so the router builds decode's.
            engine_id = prefill.spec.kv_engine_id or prefill.handoff.engine_id
            self.for_prefill["transfer_id"] = f"xfer-{uuid.uuid4()}"
            self._source = {
                "remote_engine_id": engine_id if rank is None else f"{engine_id}_dp{rank}",
                "remote_bootstrap_addr": f"http://{bootstrap_address(prefill).authority}",
            }

    def for_decode(self, returned: Any) -> Any:
        """None with a connector that passes the cache through a store, and so needs no parameters."""
        if self._source:
            return self.for_prefill | {"do_remote_decode": False, "do_remote_prefill": True} | self._source
        if returned is None and self._connector == NIXL:
            raise BadResponse("The prefill worker gave no kv_transfer_params; is it launched as a KV producer?")
        return returned
