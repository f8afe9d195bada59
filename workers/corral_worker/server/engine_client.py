"""The event loop's side of the engine: submits requests, and routes each step's outputs to their calls."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from grpc import StatusCode

from corral_worker.engine.engine import Engine
from corral_worker.engine.request import EngineOutput, HostKV, Request, SampledToken
from corral_worker.server.context import RequestContext, RequestError, as_request_error
from corral_worker.server.kv_events import KvEventPublisher
from corral_worker.server.responses import ResponseStream

OnOutput = Callable[[EngineOutput], None]


class EngineClient:
    def __init__(self, engine: Engine) -> None:
        self.kv_events = KvEventPublisher()
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._handlers: dict[Request, OnOutput] = {}
        self._steps: deque[list[EngineOutput]] = deque()
        self._is_behind = False

    async def generate(
        self, ctx: RequestContext, stream: ResponseStream, on_first_token: Callable[[], None] | None = None
    ) -> None:
        """Run a call's choices and write their tokens. It is complete at the last token, however slow its reader."""

        def on_output(output: EngineOutput) -> None:
            nonlocal on_first_token
            assert isinstance(output.result, SampledToken)
            stream.push(output.request.index, output.result, output.finish, has_more=self._is_behind)
            ctx.record_token(output.request.index)
            if on_first_token:
                on_first_token()
                on_first_token = None
            if output.finish:
                ctx.unfinished -= 1
                if not ctx.unfinished:
                    ctx.complete()

        with ctx.on_failure(stream.fail), self._submit(ctx, stream.requests, on_output):
            await stream.write_all()

    async def prefill(self, ctx: RequestContext, request: Request) -> HostKV:
        """Run a `prefill_only` request. Await it through `ctx.gather`, which cancels it if the call fails."""
        outputs: asyncio.Queue[EngineOutput] = asyncio.Queue()
        with self._submit(ctx, [request], outputs.put_nowait):
            host_kv = (await outputs.get()).result
        assert isinstance(host_kv, HostKV)
        return host_kv

    def take_step(self, outputs: list[EngineOutput]) -> None:
        """Called on the engine's thread."""
        self._steps.append(outputs)
        self._loop.call_soon_threadsafe(self._handle_steps)

    def flush_cache(self) -> None:
        self._engine.flush_cache()
        self.kv_events.publish(self._engine.take_cache_events())

    def _handle_steps(self) -> None:
        """If the loop has fallen behind the engine, each call gets the tokens of several steps in one message."""
        self.kv_events.publish(self._engine.take_cache_events())
        for later_steps in reversed(range(len(self._steps))):
            self._is_behind = later_steps > 0
            for output in self._steps.popleft():
                if handler := self._handlers.get(output.request):
                    handler(output)

    @contextlib.contextmanager
    def _submit(self, ctx: RequestContext, requests: Sequence[Request], on_output: OnOutput) -> Iterator[None]:
        """The requests are aborted in the engine when the block ends, or as soon as the call fails."""

        def record_finished(*finished: Request) -> None:
            for request in finished:
                del self._handlers[request]
                ctx.record.computed_prompt_tokens += request.computed_prompt_tokens
            ctx.record.cached_tokens = requests[0].cached_tokens

        def handle(output: EngineOutput) -> None:
            if output.finish:
                record_finished(output.request)
            if output.finish == "out_of_memory":
                ctx.fail(as_request_error(MemoryError()))
            elif output.result is None:
                ctx.fail(_sampling_error(output.request))
            else:
                on_output(output)

        def abort(_: object = None) -> None:
            unfinished = [request for request in requests if request in self._handlers]
            self._engine.abort(*unfinished)
            record_finished(*unfinished)

        with ctx.on_failure(abort):
            self._handlers.update(dict.fromkeys(requests, handle))
            try:
                self._engine.add(*requests)
                yield
            finally:
                abort()


def _sampling_error(request: Request) -> RequestError:
    invalid = StatusCode.INVALID_ARGUMENT
    if request.grammar and request.grammar.error:
        return RequestError(invalid, f"the grammar failed during generation: {request.grammar.error}")
    if request.grammar and len(request.output) < request.min_new_tokens:
        return RequestError(invalid, "min_new_tokens cannot be met: the grammar allows only stop tokens")
    return RequestError(StatusCode.INTERNAL, "the model's logits are not finite")
