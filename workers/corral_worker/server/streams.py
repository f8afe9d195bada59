"""Carries the engine's updates to the calls that wait for them. Runs on the event loop only."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence

import grpc

from corral_worker.scheduler.engine import Engine
from corral_worker.scheduler.request import Request, Sampled, Saved, Update
from corral_worker.server.calls import Call, CallFailed
from corral_worker.server.responses import Stream


class Streams:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._listeners: dict[Request, Callable[[Update], None]] = {}

    @contextlib.contextmanager
    def open(
        self, call: Call, requests: Sequence[Request], on_token: Callable[[], None] = lambda: None
    ) -> Iterator[Stream]:
        """Generate a call's choices. The call is complete with their last token, however slow its reader."""
        stream = Stream(requests)

        def push(update: Update) -> None:
            assert isinstance(update.outcome, Sampled)
            stream.push(update.request.index, update.outcome, update.finish)
            call.trail.note_token(update.request.index)
            on_token()
            if update.finish:
                call.places -= 1
                if not call.places:
                    call.complete()

        with call.on_failure(stream.fail), self._running(call, requests, push):
            yield stream

    async def export(self, call: Call, request: Request) -> Saved:
        """To be awaited through `call.wait`."""
        updates: asyncio.Queue[Update] = asyncio.Queue()
        with self._running(call, [request], updates.put_nowait):
            saved = (await updates.get()).outcome
        assert isinstance(saved, Saved)
        return saved

    def deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if listener := self._listeners.get(update.request):
                listener(update)

    @contextlib.contextmanager
    def _running(self, call: Call, requests: Sequence[Request], take: Callable[[Update], None]) -> Iterator[None]:
        """However the block ends, and as soon as the call fails, the requests are out of the engine."""

        def leave(*leaving: Request) -> None:
            for request in leaving:
                del self._listeners[request]
                call.record.computed_prompt_tokens += request.computed_prompt_tokens
            call.record.cached_tokens = requests[0].cached_tokens

        def listen(update: Update) -> None:
            if update.finish:
                leave(update.request)
            if update.outcome is None:
                call.fail(_explain_failure(update.request))
            else:
                take(update)

        def stop(_: object = None) -> None:
            unfinished = [request for request in requests if request in self._listeners]
            self._engine.abort(*unfinished)
            leave(*unfinished)

        with call.on_failure(stop):
            self._listeners.update(dict.fromkeys(requests, listen))
            try:
                self._engine.add(*requests)
                yield
            finally:
                stop()


def _explain_failure(request: Request) -> CallFailed:
    invalid = grpc.StatusCode.INVALID_ARGUMENT
    if request.guide and request.guide.error:
        return CallFailed(invalid, f"the constraint cannot be followed: {request.guide.error}")
    if request.guide and len(request.output) < request.min_new_tokens:
        return CallFailed(invalid, "the constraint allows only stop tokens, before min_new_tokens")
    return CallFailed(grpc.StatusCode.INTERNAL, "the model's logits are not finite")
