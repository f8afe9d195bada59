"""Generating on gRPC workers, and streaming the output. A generation can move from one worker to another."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import msgspec

from corral.disaggregation.grpc import DisaggregatedEngine
from corral.dispatch.attempt import Attempt
from corral.dispatch.concurrency import run_all
from corral.dispatch.leg import Leg
from corral.domain.workers import DeferredGrammars
from corral.engines.inference import EngineRequest, Finish, Tokens
from corral.gateway.exchange import JSON_HEADER, STREAM_HEADERS, Exchange
from corral.gateway.generation.grammar_start import ignored_grammar
from corral.gateway.generation.images import RequestImages
from corral.gateway.generation.output import Choice, Delta, Encoder, count_prompts, joined
from corral.gateway.generation.preprocess import PreparedRequest
from corral.gateway.threads import run_by_size
from corral.routing.prefixes import TOKEN_BYTES, PromptBytes, token_bytes

# Writing one logprob takes as long as tokenizing this many bytes.
_LOGPROB_BYTES = 8
# Packing more tokens than this for each of many choices in one go would stall other requests.
_LONG_PROMPT_TOKENS = 4096


class Generation:
    def __init__(
        self, request: PreparedRequest, encoder: Encoder[Choice], exchange: Exchange, images: RequestImages
    ) -> None:
        self.request = request
        prompts = [prompt for prompt in request.prompts for _ in range(request.n)]
        self.choices = [Choice(request, index, prompt) for index, prompt in enumerate(prompts)]
        self.tokens = 0
        self._encoder, self._exchange, self._images = encoder, exchange, images
        #: Of each choice, unless they are streamed.
        self._deltas: list[list[Delta]] = [[] for _ in prompts]
        self._tries = 0
        self._is_closing = False
        #: Of the present worker, which may not be the one that the request was preprocessed for.
        self._deferred_grammars: DeferredGrammars | None = None

    @property
    def can_resume(self) -> bool:
        """At another worker. An engine starts a grammar and these penalties afresh, whatever its prompt holds."""
        sampling = self.request.sampling
        has_state = sampling.constraint or sampling.frequency_penalty or sampling.presence_penalty
        return not self._is_closing and not (has_state and any(c.ids and not c.finish_reason for c in self.choices))

    async def run(self, attempt: Attempt) -> None:
        leg, context = attempt.answering, attempt.context
        leg.engine.check_supported(self.request.sampling)
        if constraint := self.request.sampling.constraint:
            self._deferred_grammars = attempt.selection.config.model.deferred_grammars
            if self._deferred_grammars == "all" and not self.request.has_closed_thoughts:
                raise ignored_grammar(constraint.param)
        self._tries += 1
        for choice in self.choices:
            if (finish := choice.resume()) and (data := self._read(attempt, choice, finish)):
                await self._exchange.write(data)
        if unfinished := [choice for choice in self.choices if not choice.finish_reason]:
            leg.mark_sent()
            engine = DisaggregatedEngine(attempt, attempt.prefill, len(unfinished)) if attempt.prefill else leg
            try:
                # Each choice is a request of its own to the engine, so that each can be stopped alone.
                await run_all([self._run_choice(attempt, engine, choice) for choice in unfinished])
            finally:
                if self.tokens:
                    context.prompt_tokens, context.cached_tokens = count_prompts(self.choices, self.request.n)
                    context.has_usage = True
                if self.tokens and not all(choice.finish_reason for choice in unfinished):
                    attempt.route.prompt = self.prompt_bytes()
        self._is_closing = True
        attempt.end_output()
        if self.request.stream:
            await self._exchange.end(self._encoder.closing(self.choices))
        else:
            await self._exchange.respond(200, await self._whole_response(), [JSON_HEADER, attempt.routed_header])

    def prompt_bytes(self) -> PromptBytes:
        """What the next worker must read, for the routing policy. A batch's prompts are joined."""
        data = bytearray()
        for choice in self.choices[:: self.request.n]:
            start = len(data)
            data += token_bytes(choice.prompt.ids) + token_bytes(choice.ids)
            for image in choice.prompt.images:  # their placeholders are all alike
                at = start + image.placeholders[0].offset * TOKEN_BYTES
                data[at : at + TOKEN_BYTES] = image.content_hash[:TOKEN_BYTES]
        return PromptBytes(bytes(data))

    async def _run_choice(self, attempt: Attempt, engine: Leg | DisaggregatedEngine, choice: Choice) -> None:
        reservation, write = attempt.answering.reservation, self._exchange.write
        if choice.prompt_tokens + len(self.request.sampling.logit_bias) > _LONG_PROMPT_TOKENS:
            for _ in range(choice.index):
                await asyncio.sleep(0)
        request = self._engine_request(choice, partial(self._pass_on, attempt, choice))
        async with aclosing(engine.generate(request)) as events:
            async for event in events:
                if choice.finish_reason:
                    break
                if isinstance(event, Tokens) and not (event.ids or event.prompt_logprobs):
                    continue
                if not reservation.is_answered:
                    attempt.mark_answered()
                    attempt.selection.first.record_cached(event.cached_tokens)
                    self._images.release_slot()
                await attempt.write(write, self._read(attempt, choice, event))
                if choice.finish_reason:
                    break

    def _pass_on(self, attempt: Attempt, choice: Choice, chunks: list[Tokens]) -> bool:
        """Returns False to wake the choice's task: to wait for the client before these tokens, or to end after them."""
        if self.request.stream and not self._exchange.can_write_now():
            return False
        data = b""
        try:
            for tokens in chunks:
                if attempt.prefill:
                    tokens.cached_tokens = 0  # decode counts all that it was handed
                if tokens.ids and not choice.finish_reason:
                    data += self._read(attempt, choice, tokens)
                    attempt.record_progress()
        finally:
            if data:
                self._exchange.write_now(data)
        return not choice.finish_reason

    def _read(self, attempt: Attempt, choice: Choice, event: Tokens | Finish) -> bytes:
        """Returns what to write. The caller must not await before it does, or a cut would lose these tokens."""
        before = choice.tokens
        delta = choice.read(event)
        self.tokens += choice.tokens - before
        attempt.context.record_output(self.tokens, is_timed=isinstance(event, Tokens))
        if not self.request.stream:
            self._deltas[choice.index].append(delta)
            return b""
        if self._exchange.begun:
            return self._encoder.chunk(choice, delta)
        self._exchange.begin(200, [*STREAM_HEADERS, attempt.routed_header])
        return self._encoder.opening(self.choices) + self._encoder.chunk(choice, delta)

    def _engine_request(self, choice: Choice, pass_on: Callable[[list[Tokens]], bool]) -> EngineRequest:
        """For what the choice still lacks."""
        sampling, prompt, made = self.request.sampling, choice.prompt, choice.ids
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + choice.index % self.request.n + len(made))
        if made:
            sampling = replace(sampling, min_tokens=max(sampling.min_tokens - len(made), 0), prompt_logprobs=False)
        # No id may be a prefix of another, since SGLang aborts every id that starts with the one it gets.
        request_id = self._encoder.id if self._tries == 1 else f"try{self._tries}-{self._encoder.id}"
        return EngineRequest(
            request_id if len(self.choices) == 1 else f"{request_id}-{choice.index:03}",
            prompt.ids + made if made else prompt.ids,
            sampling,
            # Not every engine can be asked for no tokens, so one is made and dropped.
            None if prompt.max_tokens is None else max(prompt.max_tokens - len(made), 1),
            vocab_size=self.request.preprocessor.model.vocab_size,
            images=prompt.images,
            unexpanded_ids=prompt.unexpanded_ids + made if prompt.images else (),
            tensor_transport=self._images.loader.transport,
            deferred_grammars=self._deferred_grammars,
            pass_on=pass_on,
        )

    async def _whole_response(self) -> bytes:
        def encode() -> bytes:
            return msgspec.json.encode(self._encoder.whole(self.choices, list(map(joined, self._deltas))))

        if (alternatives := self.request.sampling.logprobs) is None:
            return encode()
        entries = self.tokens + sum(len(deltas[0].prompt_logprobs) for deltas in self._deltas)
        return await run_by_size(entries * (alternatives + 1) * _LOGPROB_BYTES, encode)
