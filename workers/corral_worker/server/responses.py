"""Turns one call's tokens into `GenerateResponse` messages, streamed or whole."""

import asyncio
from collections.abc import Sequence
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
    #: Its last chunk, which is reused because changing a message costs less than making one.
    response: pb.GenerateResponse | None = None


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
        choice.unsent.append(sampled)
        choice.count += 1
        choice.finish = finish
        if finish or (self._chunked and (has_more or self._call.is_blocked)):
            self._changed.set()
        elif self._chunked:
            self._send_chunk(choice, choice.unsent)
            choice.unsent = []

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
        if choice.response is None:
            choice.response = pb.GenerateResponse(request_id=request.id, chunk=_constant_fields(request))
        response = choice.response
        chunk = response.chunk
        chunk.token_ids[:] = [sampled.token for sampled in new]
        chunk.completion_tokens = choice.count
        if request.logprobs is not None:
            chunk.output_logprobs.CopyFrom(_logprobs(new))
            choice.response = None  # protobuf frees replaced parts only with the whole message
        self._call.send(response)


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
