"""One call's output, as the protocol's messages."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.scheduler.request import Request, Sampled
from corral_worker.server.calls import CallFailed


@dataclass
class _Choice:
    request: Request
    unsent: list[Sampled] = field(default_factory=list)
    count: int = 0
    finish: str | None = None


class Stream:
    """A slow reader gets larger chunks, and never holds up the engine."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._choices = [_Choice(request) for request in requests]
        self._failure: CallFailed | None = None
        self._changed = asyncio.Event()

    def push(self, index: int, sampled: Sampled, finish: str | None) -> None:
        choice = self._choices[index]
        choice.unsent.append(sampled)
        choice.count, choice.finish = choice.count + 1, finish
        self._changed.set()

    def fail(self, failure: CallFailed) -> None:
        self._failure = failure
        self._changed.set()

    async def responses(self, *, chunked: bool, keep_stop: bool) -> AsyncIterator[pb.GenerateResponse]:
        unfinished = self._choices
        while unfinished:
            await self._changed.wait()
            self._changed.clear()
            # All is read at once, since more may arrive while it is being written.
            due = [choice for choice in unfinished if choice.finish or (chunked and choice.unsent)]
            ready = [response for choice in due for response in _take(choice, chunked=chunked, keep_stop=keep_stop)]
            unfinished, failure = [choice for choice in unfinished if not choice.finish], self._failure
            for response in ready:
                yield response
            if failure:
                raise failure


def _take(choice: _Choice, *, chunked: bool, keep_stop: bool) -> Iterator[pb.GenerateResponse]:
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
        # As TokenSpeed's does, a streamed Complete repeats the last delta.
        complete = pb.GenerateComplete(
            output_ids=ids, finish_reason=choice.finish, matched_token_id=stop_token, **fields
        )
        yield pb.GenerateResponse(request_id=request.id, complete=complete)


def _logprobs(new: Sequence[Sampled]) -> pb.OutputLogProbs:
    logprobs = pb.OutputLogProbs()
    for token, logprob, alternatives in new:
        logprobs.token_ids.append(token)
        logprobs.token_logprobs.append(logprob or 0.0)
        logprobs.top_logprobs.add(token_ids=[other for other, _ in alternatives], values=[v for _, v in alternatives])
    return logprobs
