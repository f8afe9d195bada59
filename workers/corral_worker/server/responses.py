"""Turns one call's tokens into `GenerateResponse` messages, streamed or whole."""

import asyncio
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.engine.request import Request, SampledToken
from corral_worker.rpc.call import Call
from corral_worker.server.context import RequestError


@dataclass(slots=True)
class _Choice:
    request: Request
    unsent: list[SampledToken] = field(default_factory=list)
    count: int = 0
    finish: str | None = None
    #: A sent chunk of one token and no logprobs, and its parts. Changing it costs less than making another.
    response: tuple[pb.GenerateResponse, pb.GenerateStreamChunk, MutableSequence[int]] | None = None


class ResponseStream:
    """A token wakes no task while the reader keeps up. A slow reader gets larger chunks, and holds up nothing."""

    def __init__(self, message: pb.GenerateRequest, requests: Sequence[Request], call: Call) -> None:
        self.requests = requests
        self._chunked = message.stream
        self._keep_stop = message.sampling_params.no_stop_trim
        self._call = call
        self._choices = [_Choice(request) for request in requests]
        self._failure: RequestError | None = None
        self._changed = asyncio.Event()

    def push(self, index: int, sampled: SampledToken, finish: str | None, *, has_more: bool) -> None:
        """With `has_more`, a later step's tokens are about to be pushed too, and this one is sent with them."""
        choice = self._choices[index]
        choice.count += 1
        if choice.response and not (finish or has_more or choice.unsent or self._call.is_blocked):
            response, chunk, token_ids = choice.response
            token_ids[0], chunk.completion_tokens = sampled.token, choice.count
            self._call.send(response)
            return
        choice.unsent.append(sampled)
        choice.finish = finish
        if finish or self._chunked:
            self._changed.set()

    def fail(self, failure: RequestError) -> None:
        self._failure = failure
        self._changed.set()

    async def write_all(self) -> None:
        """Return once every choice has finished and been sent, or raise the call's failure."""
        unfinished = self._choices
        while unfinished:
            await self._changed.wait()
            await self._call.drain()
            self._changed.clear()
            for choice in unfinished:
                if choice.finish or (self._chunked and choice.unsent):
                    self._send_rest(choice)
            unfinished = [choice for choice in unfinished if not choice.finish]
            if self._failure:
                raise self._failure
        await self._call.drain()  # so that a shutdown waits for a slow reader

    def _send_rest(self, choice: _Choice) -> None:
        request, new, choice.unsent = choice.request, choice.unsent, []
        stop_token = new[-1].token if choice.finish == "stop" else None
        if stop_token is not None and not self._keep_stop:
            new.pop()
        if self._chunked and new:
            self._send_chunk(choice, new)
        if choice.finish:
            # As in TokenSpeed, a streamed Complete repeats the last delta.
            complete = pb.GenerateComplete(
                output_ids=[sampled.token for sampled in new],
                finish_reason=choice.finish,
                matched_token_id=stop_token,
                completion_tokens=choice.count,
                output_logprobs=None if request.logprobs is None else _logprobs(new),
                **_constant_fields(request),
            )
            self._call.send(pb.GenerateResponse(request_id=request.id, complete=complete))

    def _send_chunk(self, choice: _Choice, new: Sequence[SampledToken]) -> None:
        request = choice.request
        chunk = pb.GenerateStreamChunk(
            token_ids=[sampled.token for sampled in new],
            completion_tokens=choice.count,
            output_logprobs=None if request.logprobs is None else _logprobs(new),
            **_constant_fields(request),
        )
        self._call.send(response := pb.GenerateResponse(request_id=request.id, chunk=chunk))
        if len(new) == 1 and request.logprobs is None:
            choice.response = response, response.chunk, response.chunk.token_ids


def _constant_fields(request: Request) -> dict[str, Any]:
    return {"index": request.index, "prompt_tokens": len(request.prompt), "cached_tokens": request.cached_tokens}


def _logprobs(new: Sequence[SampledToken]) -> pb.OutputLogProbs:
    logprobs = pb.OutputLogProbs()
    for sampled in new:
        logprobs.token_ids.append(sampled.token)
        logprobs.token_logprobs.append(sampled.logprob or 0.0)
        top = sampled.top_logprobs
        logprobs.top_logprobs.add(token_ids=[other for other, _ in top], values=[value for _, value in top])
    return logprobs
