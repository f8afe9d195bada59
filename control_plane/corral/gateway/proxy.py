"""Pass-through to HTTP workers: they get the client's bytes, and the client gets theirs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import msgspec

from corral.disaggregation.handoff import PrefillResult, hand_off, uses_rooms
from corral.dispatch.attempt import Attempt
from corral.dispatch.leg import Leg
from corral.domain.checks import CHECK_HEADER
from corral.domain.engine_errors import BadResponse, EngineError, KeyRefused, TransportError
from corral.domain.errors import InvalidRequest
from corral.engines.http import MAX_RESPONSE_BYTES
from corral.engines.inference import KvTransfer
from corral.gateway import framing
from corral.gateway.exchange import END_OF_STREAM, JSON_HEADER, NO_BUFFERING_HEADER, Exchange, Headers, Reply
from corral.gateway.reported_usage import Counts, UsageReader, needs_reader
from corral.gateway.request import ClientRequest, decode_body
from corral.routing.prefixes import TOKEN_BYTES
from corral.transport.http1 import Response

_PER_HOP = {
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
_CLIENT_SECRETS = {"api-key", "authorization", "cookie", "x-api-key"}
_NOT_SENT = (
    _PER_HOP | _CLIENT_SECRETS | {"accept-encoding", "content-encoding", "expect", "host", "origin", CHECK_HEADER}
)
_OUR_OWN = {"date", "request-id", "server", "x-accel-buffering", "x-request-id", "x-smg-routed-worker-id"}
_NOT_RETURNED = {name.encode() for name in _PER_HOP | _OUR_OWN | {"set-cookie"}}
_MAX_ROOMS = 4096
# A response's opening events repeat its instructions and tools.
_MAX_HELD_BYTES = 4 << 20
# Prefill ends as it hands over, so its response is at most a moment behind decode's.
_PREFILL_LAG_SECS = 1.0


class WorkerResponse(EngineError):
    """A worker's error response, which the client gets as it is unless another worker does better."""

    def __init__(self, status: int, said: str, content: bytes, headers: Headers) -> None:
        super().__init__(f"it answered {status}: {said}", status=status)
        self.content = content
        self.headers = headers


class _PrefillResponse(msgspec.Struct):
    kv_transfer_params: Any = None


class Proxy:
    """One attempt at a request."""

    def __init__(self, attempt: Attempt, request: ClientRequest, *, generates: bool = True) -> None:
        """On a route that `generates`, an engine marks a stream's end, and takes a rank in the body."""
        self._attempt, self._request, self._generates = attempt, request, generates
        self._prefill: asyncio.Future[PrefillResult] | None = None
        #: Whether Corral has asked for a stream's usage, which the client has not.
        self._hides_usage = False
        self._usage = UsageReader() if needs_reader(request) else None

    async def relay(self, reply: Reply) -> None:
        leg, as_sent = self._attempt.answering, self._request
        if not leg.target.refuses_stream_options and (asking := as_sent.asking_for_usage()):
            self._request, self._hides_usage = asking, True
        async with self._prefilling() as added:
            response = await self._post(leg, added)
            # The engines that can be disaggregated all take the field.
            if response.status in (400, 422) and self._hides_usage and not self._prefill:
                response = await self._retry_without_usage(leg, response, as_sent)
            try:
                if response.status == 200 and response.header(b"content-type").lower().startswith(b"text/event-stream"):
                    await self._relay_stream(response, reply)
                    return
                content = await self._read_whole(leg, response)
                status, headers = response.status, self._returned_headers(response)
            finally:
                response.release()
            if self._prefill:
                content = await self._correct_cached_tokens(self._prefill, content)
            counts = self._usage.read_whole(content) if self._usage else _search_counts(content)
            self._record_usage(counts)
            tokens = counts.output if counts else 0
            if self._generates and not (tokens or self._attempt.context.has_usage):
                tokens = -(-framing.text_bytes(content) // TOKEN_BYTES)
            self._attempt.context.record_output(tokens, is_timed=False)
            await reply.respond(status, content, headers)

    async def fetch(self) -> bytes:
        """The worker's response, for Corral's own use."""
        async with self._prefilling() as added:
            return await self._ask(self._attempt.answering, added)

    async def _relay_stream(self, response: Response, reply: Reply) -> None:
        attempt, context, leg = self._attempt, self._attempt.context, self._attempt.answering
        framer = framing.EventFramer(max(self._request.choices, 1) if self._generates else 0)
        held = bytearray()
        # Translating to another API needs the request's task.
        pass_on = self._token_relay(framer, reply) if isinstance(reply, Exchange) else None
        try:
            while chunk := await response.read_some(pass_on):
                if not (events := framer.push(chunk)):
                    continue
                if framer.error:
                    await self._relay_error(reply, *framer.error, events if framer.saw_done else events + END_OF_STREAM)
                if self._prefill:
                    events = await self._correct_cached_tokens(self._prefill, events)
                if not leg.reservation.is_answered:
                    # Held back until a token follows, so that the request can still move.
                    if self._generates and len(held) < _MAX_HELD_BYTES and framing.is_preamble(events):
                        held += events
                        continue
                    events, held = bytes(held) + events, bytearray()
                    attempt.mark_answered()
                    reply.begin(200, [*self._returned_headers(response), NO_BUFFERING_HEADER])
                if framer.has_usage:
                    counts = self._usage.read_events(events) if self._usage else _search_counts(events)
                    self._record_usage(counts)
                    framer.tokens = (counts and counts.output) or framer.tokens
                    events = framing.without_usage_chunk(events) if self._hides_usage else events
                context.record_output(framer.tokens, is_timed=framer.tokens > context.output_tokens)
                if framer.saw_done:  # clients may leave now, without waiting for the body's end
                    leg.mark_succeeded()
                    context.is_complete = True
                await attempt.write(reply.write, events)
        except TransportError:
            if not framer.saw_done:
                raise
        attempt.end_output()
        rest = framer.flush()
        if not framer.is_complete:
            raise TransportError("it closed the stream before its end")
        if not reply.begun:
            reply.begin(200, [*self._returned_headers(response), NO_BUFFERING_HEADER])
        await reply.end(bytes(held) + rest)

    def _token_relay(self, framer: framing.EventFramer, exchange: Exchange) -> Callable[[bytes], bool]:
        attempt, context = self._attempt, exchange.context

        def pass_on(chunk: bytes) -> bool:
            if not (exchange.can_write_now() and framer.take_token(chunk)):
                return False
            exchange.write_now(chunk)
            context.record_output(framer.tokens, is_timed=True)
            attempt.record_progress()
            return True

        return pass_on

    async def _relay_error(self, reply: Reply, status: int, error: bytes, last_events: bytes) -> NoReturn:
        """Engines send their status before they begin, so a later failure comes as an event."""
        said = self._attempt.answering.engine.quote(error.decode(errors="replace"))
        if not reply.begun:
            raise WorkerResponse(status, said, error, [JSON_HEADER, self._attempt.routed_header])
        self._attempt.end_output()
        await reply.end(last_events)
        raise EngineError(f"its stream ended with {said}", status=status)

    def _prefilling(self) -> AbstractAsyncContextManager[dict[str, Any]]:
        """Runs the prefill leg, if there is one, and gives the fields to add to the decode leg's body."""
        return self._handing_off(prefill) if (prefill := self._attempt.prefill) else nullcontext({})

    @asynccontextmanager
    async def _handing_off(self, prefill: Leg) -> AsyncIterator[dict[str, Any]]:
        decode, choices = self._attempt.answering, max(self._request.choices, 1)
        if choices > 1 and not uses_rooms(prefill):
            # One set of `kv_transfer_params` serves one choice, so decode computes these prompts itself.
            prefill.release()
            yield {}
            return
        if choices > _MAX_ROOMS:
            raise InvalidRequest(f"One request may ask for {_MAX_ROOMS} choices, over all its prompts", param="n")
        async with hand_off(self._attempt, prefill, partial(self._run_prefill, prefill), choices) as handoff:
            transfer, self._prefill = handoff
            yield decode.engine.decode_fields(transfer, decode.rank)

    async def _run_prefill(self, leg: Leg, transfer: KvTransfer) -> PrefillResult:
        with self._attempt.blaming(leg):
            content = await self._ask(leg, leg.engine.prefill_fields(self._request.path, transfer))
            if failed := framing.error_in(content):
                raise EngineError(f"The prefill worker failed: {leg.engine.quote(failed[1].decode(errors='replace'))}")
        if (cached := framing.cached_tokens(content)) is not None:
            leg.reservation.record_cached(cached)
        if transfer.rooms:
            leg.finish()
            return PrefillResult(cached or 0)
        try:
            return PrefillResult(cached or 0, decode_body(content, _PrefillResponse).kv_transfer_params)
        except InvalidRequest:
            raise BadResponse("The prefill worker's response is not a JSON object") from None

    async def _correct_cached_tokens(self, prefill: asyncio.Future[PrefillResult], output: bytes) -> bytes:
        # With `kv_transfer_params`, prefill has held its pages until this first output.
        if (leg := self._attempt.prefill) and not leg.reservation.is_released and not uses_rooms(leg):
            leg.finish()
        if not framing.mentions_cached_tokens(output):
            return output
        await asyncio.wait([prefill], timeout=_PREFILL_LAG_SECS)
        return framing.with_cached_tokens(output, prefill.result().cached_tokens if prefill.done() else 0)

    async def _retry_without_usage(self, leg: Leg, refusal: Response, as_sent: ClientRequest) -> Response:
        """Some engines refuse any field that they do not know. Any other refusal is raised."""
        try:
            await self._read_whole(leg, refusal)
        except WorkerResponse as error:
            if b"stream_options" not in error.content:
                raise
        finally:
            refusal.release()
        self._request, self._hides_usage = as_sent, False
        response = await self._post(leg, {})
        leg.target.refuses_stream_options = response.status == 200
        return response

    async def _post(self, leg: Leg, added: Mapping[str, Any]) -> Response:
        """The caller must release the response."""
        request = self._request
        if leg.rank is not None and self._generates and not request.names_rank:
            added = {**leg.engine.rank_fields(leg.rank), **added}
        body = request.body_for(leg.model.engine_name, added)
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_SENT}
        if not request.model_span:
            # The body is known to be JSON, whatever a plain `curl -d` called it.
            headers["content-type"] = "application/json"
        leg.mark_sent()
        headers |= leg.metadata
        return await leg.engine.forward(
            f"{request.path}?{request.query}" if request.query else request.path, body, headers
        )

    async def _ask(self, leg: Leg, added: Mapping[str, Any]) -> bytes:
        response = await self._post(leg, added)
        try:
            return await self._read_whole(leg, response)
        finally:
            response.release()

    async def _read_whole(self, leg: Leg, response: Response) -> bytes:
        content = await response.read(MAX_RESPONSE_BYTES)
        if response.status == 401:
            raise KeyRefused
        if response.status >= 400:
            said = leg.engine.quote(content[:2000].decode(errors="replace"))
            raise WorkerResponse(response.status, said, content, self._returned_headers(response))
        leg.reservation.mark_answered()
        return content

    def _record_usage(self, counts: Counts | None) -> None:
        if counts and counts.cached is not None:
            self._attempt.answering.reservation.record_cached(counts.cached)
        if counts and counts.prompt:
            context = self._attempt.context
            context.prompt_tokens, context.cached_tokens, context.has_usage = counts.prompt, counts.cached or 0, True

    def _returned_headers(self, response: Response) -> Headers:
        return [*(header for header in response.headers if header[0] not in _NOT_RETURNED), self._attempt.routed_header]


def _search_counts(output: bytes) -> Counts:
    return Counts(framing.prompt_tokens(output), framing.cached_tokens(output), framing.completion_tokens(output))
