"""Running an attempt's encode, prefill and decode legs on gRPC workers, so that they look like one engine."""

from collections.abc import Sequence
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial

import msgspec

from corral.disaggregation.handoff import PrefillResult, hand_off, open_room, uses_rooms
from corral.dispatch.attempt import Attempt
from corral.dispatch.concurrency import run_all
from corral.dispatch.leg import Leg
from corral.domain.engine_errors import BadResponse
from corral.engines.inference import EngineRequest, Events, KvTransfer, Logprob, Tokens
from corral.engines.media.packer import Packer


class DisaggregatedEngine:
    """Each choice has a hand-off of its own, since a KV cache can be fetched only once."""

    def __init__(self, attempt: Attempt, prefill: Leg, choices: int) -> None:
        self._attempt = attempt
        self._prefill = prefill
        self._handoffs_left = choices
        prefill.mark_sent()

    async def generate(self, request: EngineRequest) -> Events:
        attempt, prefill, has_rooms = self._attempt, self._prefill, uses_rooms(self._prefill)
        encoders = attempt.add_encoders([image.content_hash for image in request.images]) if has_rooms else []
        first_legs = partial(self._encode_and_prefill, replace(request, pass_on=None), encoders)
        async with hand_off(attempt, prefill, first_legs) as handoff:
            transfer, prefilling = handoff
            # With neither a room nor parameters, decode may have to compute the prompt itself.
            needs_pixels = not (transfer.rooms or transfer.parameters)
            decoding = attempt.answering.generate(replace(request, transfer=transfer), sends_pixels=needs_pixels)
            async with aclosing(decoding) as events:
                try:
                    event = await anext(events)
                except BaseException:
                    if not has_rooms:
                        prefill.engine.abort_in_background(request.request_id)  # it holds the pages for decode
                    raise
                result = await prefilling
                self._handoffs_left -= 1
                if not self._handoffs_left:
                    prefill.finish()
                if result.prompt_logprobs and isinstance(event, Tokens):
                    event.prompt_logprobs = result.prompt_logprobs
                event.cached_tokens = result.cached_tokens
                yield event
                async for event in events:
                    event.cached_tokens = result.cached_tokens
                    yield event

    async def _encode_and_prefill(
        self, request: EngineRequest, encoders: Sequence[Leg], transfer: KvTransfer
    ) -> PrefillResult:
        request = replace(request, transfer=transfer, image_rooms=[open_room(encoder) for encoder in encoders])
        with ExitStack() as packers:
            prefilling = self._run_prefill(request)
            encodings = [self._encode(leg, request, index, packers) for index, leg in enumerate(encoders)]
            try:
                (result, *_) = await run_all([prefilling, *encodings])
            except BaseException:
                for index, encoder in enumerate(encoders):
                    encoder.engine.abort_in_background(_encode_id(request, index))
                raise
        for encoder in encoders:
            encoder.finish()
        assert result
        return result

    async def _encode(self, leg: Leg, request: EngineRequest, index: int, packers: ExitStack) -> None:
        packer = packers.enter_context(Packer(*leg.pixel_form(request.tensor_transport)))
        leg.mark_sent()
        with self._attempt.blaming(leg):
            image, room = request.images[index], request.image_rooms[index]
            await leg.engine.encode(_encode_id(request, index), image, room, packer, leg.metadata)

    async def _run_prefill(self, request: EngineRequest) -> PrefillResult:
        """Its tokens are dropped."""
        leg = self._prefill
        prompt_logprobs: Sequence[Logprob] = ()
        with self._attempt.blaming(leg):
            events = leg.generate(leg.engine.prefill_request(request), sends_pixels=not request.image_rooms)
            async with aclosing(events):
                while isinstance(event := await anext(events), Tokens):
                    prompt_logprobs = prompt_logprobs or event.prompt_logprobs
            try:
                return PrefillResult(
                    event.cached_tokens, msgspec.json.decode(event.transfer or "null"), prompt_logprobs
                )
            except msgspec.DecodeError:
                raise BadResponse("The prefill worker's kv_transfer_params are not JSON") from None


def _encode_id(request: EngineRequest, index: int) -> str:
    return f"{request.request_id}-image{index}"
