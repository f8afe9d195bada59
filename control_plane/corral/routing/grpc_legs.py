"""Running a plan's legs on gRPC workers, so that they look like one engine."""

import random
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import replace
from typing import Literal

import msgspec

from corral.engines.base import BadAnswer
from corral.engines.generation import Finish, Generation, Logprob, PixelForm, Tokens
from corral.engines.grpc import GrpcEngine
from corral.engines.handoff import Room, TransferParameters, bootstrap_address
from corral.engines.media import Packer
from corral.engines.tokenspeed import TokenSpeedGrpc
from corral.routing.leg import Leg
from corral.routing.plan import Plan
from corral.routing.tasks import run_all
from corral_common.shm import shm_namespace_id

TensorTransport = Literal["inline", "shm", "auto"]
Events = AsyncGenerator[Tokens | Finish]


def open_room(source: Leg, bits: int = 63) -> Room:
    """Engines take the room modulo their number of ranks for the rank that fills it."""
    address, ranks = bootstrap_address(source.target.worker), len(source.target.ranks)
    number = random.randrange(1, (1 << bits) // ranks) * ranks + (source.rank.index or 0)
    return Room(address.host, address.port, number)


class GrpcLegs:
    """Each choice has a hand-off of its own, since what a worker hands over can be fetched only once."""

    def __init__(self, plan: Plan, choices: int, transport: TensorTransport) -> None:
        self._plan = plan
        self._transport = transport
        self._handoffs_left = choices
        plan.answering.mark_sent()
        if plan.prefill:
            plan.prefill.mark_sent()

    def generate(self, generation: Generation) -> Events:
        plan = self._plan
        if plan.prefill is None:
            return self._call(plan.answering, generation, pixels=True)
        handoff = plan.prefill.target.worker.handoff
        split = self._through_rooms if handoff and handoff.style == "rooms" else self._with_parameters
        return split(plan.prefill, generation)

    async def _through_rooms(self, prefill: Leg, generation: Generation) -> Events:
        plan = self._plan
        encoders = plan.reserve_encoders([image.content_hash for image in generation.images])
        generation = replace(generation, room=open_room(prefill, _engine(prefill).room_bits))
        async with (
            plan.alongside(self._encode_and_prefill(prefill, encoders, generation)) as prefilling,
            aclosing(self._call(plan.answering, generation, pixels=False)) as events,
        ):
            first = await anext(events)
            finish, prompt_logprobs = await prefilling
            self._handed_over(prefill)
            if prompt_logprobs and isinstance(first, Tokens):
                first.prompt_logprobs = prompt_logprobs
            async for event in _with_cached_tokens(first, events, finish.cached_tokens):
                yield event

    async def _with_parameters(self, prefill: Leg, generation: Generation) -> Events:
        transfer = TransferParameters(prefill.target.worker, prefill.rank.index)
        sampling = replace(
            generation.sampling,
            min_tokens=0,
            stop_token_ids=(),
            ignore_eos=True,
            constraint=None,
            logprobs=None,
            prompt_logprobs=False,
        )
        first_leg = replace(generation, sampling=sampling, max_tokens=1, stream=False)
        with self._plan.blaming(prefill):
            finish, _ = await self._prefill(prefill, replace(first_leg, transfer=_json(transfer.for_prefill)))
            try:
                directions = transfer.for_decode(msgspec.json.decode(finish.transfer or "null"))
            except msgspec.DecodeError:
                raise BadAnswer("The prefill worker's kv_transfer_params are not JSON") from None
        generation = replace(generation, transfer=directions and _json(directions))
        # With no directions, decode may have to compute the prompt after all.
        async with aclosing(self._call(self._plan.answering, generation, pixels=not directions)) as events:
            try:
                first = await anext(events)
            except BaseException:
                _engine(prefill).abort_in_background(generation.request_id)  # it holds the pages for decode
                raise
            self._handed_over(prefill)
            async for event in _with_cached_tokens(first, events, finish.cached_tokens):
                yield event

    async def _encode_and_prefill(
        self, prefill: Leg, encoders: Sequence[Leg], generation: Generation
    ) -> tuple[Finish, Sequence[Logprob]]:
        generation = replace(generation, image_rooms=[open_room(encoder) for encoder in encoders])
        with ExitStack() as packers:
            prefilling = self._prefill(prefill, generation)
            encodings = [self._encode(leg, generation, index, packers) for index, leg in enumerate(encoders)]
            try:
                (outcome, *_) = await run_all([prefilling, *encodings])
            except BaseException:
                for index, encoder in enumerate(encoders):
                    _engine(encoder).abort_in_background(_encode_id(generation, index))
                raise
        for encoder in encoders:
            encoder.finish()
        assert outcome
        return outcome

    async def _encode(self, leg: Leg, generation: Generation, index: int, packers: ExitStack) -> None:
        engine, packer = leg.engine, packers.enter_context(Packer(*self._pixel_form(leg)))
        assert isinstance(engine, TokenSpeedGrpc)
        leg.mark_sent()
        with self._plan.blaming(leg):
            image, room = generation.images[index], generation.image_rooms[index]
            await engine.encode(_encode_id(generation, index), image, room, packer, leg.context)

    async def _prefill(self, leg: Leg, generation: Generation) -> tuple[Finish, Sequence[Logprob]]:
        """Its tokens are dropped. Only it has the prompt's logprobs, and the true count of cached tokens."""
        prompt_logprobs: Sequence[Logprob] = ()
        with self._plan.blaming(leg):
            async with aclosing(self._call(leg, generation, pixels=not generation.image_rooms)) as events:
                while isinstance(event := await anext(events), Tokens):
                    prompt_logprobs = prompt_logprobs or event.prompt_logprobs
        return event, prompt_logprobs

    def _handed_over(self, prefill: Leg) -> None:
        self._handoffs_left -= 1
        if not self._handoffs_left:
            prefill.finish()

    def _call(self, leg: Leg, generation: Generation, *, pixels: bool) -> Events:
        if generation.images or leg.rank.index is not None:
            generation = replace(generation, rank=leg.rank.index, pixels=self._pixel_form(leg) if pixels else None)
        return _engine(leg).generate(generation, leg.context)

    def _pixel_form(self, leg: Leg) -> PixelForm:
        assert leg.target.worker.facts
        intake = leg.target.worker.facts.pixels
        if not intake.can_share or self._transport == "inline":
            return PixelForm(intake.dtype, shared=False)
        # `shm` is the operator's word for a worker that does not say. It cannot overrule one that does.
        is_shared = intake.shm_namespace == shm_namespace_id() if intake.shm_namespace else self._transport == "shm"
        return PixelForm(intake.dtype, is_shared)


async def _with_cached_tokens(first: Tokens | Finish, rest: Events, count: int) -> AsyncIterator[Tokens | Finish]:
    """Decode counts all that it was handed as cached."""
    first.cached_tokens = count
    yield first
    async for event in rest:
        event.cached_tokens = count
        yield event


def _engine(leg: Leg) -> GrpcEngine:
    assert isinstance(leg.engine, GrpcEngine)
    return leg.engine


def _encode_id(generation: Generation, index: int) -> str:
    return f"{generation.request_id}-image{index}"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
