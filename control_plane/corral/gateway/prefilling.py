"""The prefill leg of a request that is split over HTTP workers."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import UNSET

from corral.domain.errors import InvalidRequest
from corral.engines.base import BadAnswer, EngineError
from corral.engines.handoff import TransferParameters, room_fields
from corral.gateway.framing import CACHED_COUNT, cached_tokens, error_in
from corral.gateway.inference import Attempt
from corral.gateway.posting import ask
from corral.gateway.request import decode_body
from corral.routing.grpc_legs import open_room
from corral.routing.leg import Leg

_MOST_ROOMS = 4096
# Prefill ends as it hands over, so its answer is at most a moment behind decode's.
_LAG_SECS = 1.0
# Quotes inside JSON strings are escaped, so generated text cannot match.
_NO_DETAILS = re.compile(rb'"prompt_tokens_details"\s*:\s*null')
# vLLM's prefill must stop at one token, by length, and answer in one piece.
_ONE_TOKEN = {"max_tokens": 1, "max_completion_tokens": 1, "stream": False, "ignore_eos": True}
_DROPPED = dict.fromkeys(("stream_options", "min_tokens", "stop", "stop_token_ids"), UNSET)


class _Directions(msgspec.Struct):
    kv_transfer_params: Any = None


@dataclass
class Prefilled:
    #: What the answering worker is told besides the client's fields.
    fields: dict[str, Any] = field(default_factory=dict)
    answer: "asyncio.Future[bytes] | None" = None
    #: The leg, if it holds its pages until decode answers.
    holding: Leg | None = None

    async def corrected(self, answered: bytes) -> bytes:
        """Some of decode's answer, with prefill's count of cached tokens. Decode counts all that it was handed."""
        if self.holding:
            self.holding.finish()
            self.holding = None
        if self.answer is None or not (b'"cached_tokens"' in answered or b'"prompt_tokens_details"' in answered):
            return answered
        await asyncio.wait([self.answer], timeout=_LAG_SECS)
        count = (cached_tokens(self.answer.result()) if self.answer.done() else None) or 0
        if count:
            answered = _NO_DETAILS.sub(b'"prompt_tokens_details":{"cached_tokens":0}', answered)
        return CACHED_COUNT.sub(lambda found: b"%b%d" % (found[1], count), answered)


def prefilled(attempt: Attempt, leg: Leg) -> AbstractAsyncContextManager[Prefilled]:
    handoff = leg.target.worker.handoff
    return _through_rooms(attempt, leg) if handoff and handoff.style == "rooms" else _with_parameters(attempt, leg)


@asynccontextmanager
async def _through_rooms(attempt: Attempt, leg: Leg) -> AsyncIterator[Prefilled]:
    choices = attempt.request.choices
    if choices > _MOST_ROOMS:
        raise InvalidRequest(f"One request may ask for {_MOST_ROOMS} choices, over all its prompts", param="n")
    rooms = [room_fields(open_room(leg)) for _ in range(max(choices, 1))]
    shared = rooms[0] if choices <= 1 else {name: [room[name] for room in rooms] for name in rooms[0]}

    async def prefill() -> bytes:
        answer = await _ask(attempt, leg, shared | _given(routed_dp_rank=leg.rank.index))
        leg.finish()
        return answer

    ranks = _given(routed_dp_rank=attempt.leg.rank.index, disagg_prefill_dp_rank=leg.rank.index)
    async with attempt.plan.alongside(prefill()) as answer:
        yield Prefilled(shared | ranks, answer)


@asynccontextmanager
async def _with_parameters(attempt: Attempt, leg: Leg) -> AsyncIterator[Prefilled]:
    if attempt.request.choices > 1:
        # A hand-off has one taker, so decode computes these prompts itself.
        leg.release()
        yield Prefilled()
        return
    transfer = TransferParameters(leg.target.worker, leg.rank.index)
    limits = {"max_output_tokens": 1, "stream": False} if attempt.request.path == "/v1/responses" else _ONE_TOKEN
    answer = asyncio.get_running_loop().create_future()
    answer.set_result(await _ask(attempt, leg, {**limits, **_DROPPED, "kv_transfer_params": transfer.for_prefill}))
    with attempt.plan.blaming(leg):
        try:
            directions = transfer.for_decode(decode_body(answer.result(), _Directions).kv_transfer_params)
        except InvalidRequest:
            raise BadAnswer("The prefill worker's answer is not a JSON object") from None
    yield Prefilled(_given(kv_transfer_params=directions), answer, leg)


async def _ask(attempt: Attempt, leg: Leg, added: dict[str, Any]) -> bytes:
    with attempt.plan.blaming(leg):
        answer = await ask(attempt, leg, added)
        if failed := error_in(answer):
            raise EngineError(f"The prefill worker failed: {leg.engine.quote(failed[1].decode(errors='replace'))}")
    return answer


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
