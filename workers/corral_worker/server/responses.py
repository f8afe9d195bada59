"""Turns one call's tokens into `GenerateResponse` messages, streamed or whole."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.engine.request import Request, SampledToken
from corral_worker.server.context import RequestError

Write = Callable[[pb.GenerateResponse], Awaitable[None]]


@dataclass
class _Choice:
    request: Request
    unsent: list[SampledToken] = field(default_factory=list)
    count: int = 0
    finish: str | None = None


class ResponseStream:
    """A slow reader gets larger chunks, and never holds up the engine."""

    def __init__(self, message: pb.GenerateRequest, requests: Sequence[Request], write: Write) -> None:
        self.requests = requests
        self._chunked = message.stream
        self._keep_stop = message.sampling_params.no_stop_trim
        self._write = write
        self._choices = [_Choice(request) for request in requests]
        self._failure: RequestError | None = None
        self._changed = asyncio.Event()

    def push(self, index: int, sampled: SampledToken, finish: str | None) -> None:
        choice = self._choices[index]
        choice.unsent.append(sampled)
        choice.count, choice.finish = choice.count + 1, finish
        self._changed.set()

    def fail(self, failure: RequestError) -> None:
        self._failure = failure
        self._changed.set()

    async def write_all(self) -> None:
        """Return once every choice has finished and been written, or raise the call's failure."""
        unfinished = self._choices
        while unfinished:
            await self._changed.wait()
            self._changed.clear()
            # Read all of the state before the first write, since more tokens may arrive during it.
            due = [choice for choice in unfinished if choice.finish or (self._chunked and choice.unsent)]
            ready = [response for choice in due for response in _take_responses(choice, self._chunked, self._keep_stop)]
            unfinished, failure = [choice for choice in unfinished if not choice.finish], self._failure
            for response in ready:
                await self._write(response)
            if failure:
                raise failure


def _take_responses(choice: _Choice, chunked: bool, keep_stop: bool) -> Iterator[pb.GenerateResponse]:
    request, new, choice.unsent = choice.request, choice.unsent, []
    stop_token = new[-1].token if choice.finish == "stop" else None
    if stop_token is not None and not keep_stop:
        new.pop()
    ids = [sampled.token for sampled in new]
    fields: dict[str, Any] = {
        "index": request.index,
        "prompt_tokens": len(request.prompt),
        "completion_tokens": choice.count,
        "cached_tokens": request.cached_tokens,
        "output_logprobs": None if request.logprobs is None else _logprobs(new),
    }
    if chunked and ids:
        yield pb.GenerateResponse(request_id=request.id, chunk=pb.GenerateStreamChunk(token_ids=ids, **fields))
    if choice.finish:
        # As in TokenSpeed, a streamed Complete repeats the last delta.
        complete = pb.GenerateComplete(
            output_ids=ids, finish_reason=choice.finish, matched_token_id=stop_token, **fields
        )
        yield pb.GenerateResponse(request_id=request.id, complete=complete)


def _logprobs(new: Sequence[SampledToken]) -> pb.OutputLogProbs:
    logprobs = pb.OutputLogProbs()
    for token, logprob, top_logprobs in new:
        logprobs.token_ids.append(token)
        logprobs.token_logprobs.append(logprob or 0.0)
        logprobs.top_logprobs.add(token_ids=[other for other, _ in top_logprobs], values=[v for _, v in top_logprobs])
    return logprobs
