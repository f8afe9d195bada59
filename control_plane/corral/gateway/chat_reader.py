"""Reading an HTTP worker's chat completion as typed deltas, for an API that the worker does not serve itself."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from corral.domain.engine_errors import BadResponse, EngineError
from corral.gateway.call_pieces import CallPieces
from corral.gateway.exchange import Headers, Reply
from corral.gateway.generation.output import ChoiceState, Delta, Encoder
from corral.gateway.proxy import WorkerResponse
from corral.prompts.parsers.base import ToolCall, load_json, new_call_id

_DATA = re.compile(rb"^data: ?(.+?)\r?$", re.MULTILINE)


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None

    @property
    def written_arguments(self) -> str:
        given = self.arguments
        return msgspec.json.encode(given).decode() if isinstance(given, dict) else given or ""


class _Call(Struct):
    function: _Function | None = None
    index: int | None = None
    id: str | None = None


class _Part(Struct):
    text: str | None = None


class _Message(Struct):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    #: The stop string, under SGLang's name and vLLM's.
    matched_stop: Any = None
    stop_reason: Any = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Timings(Struct):
    """llama.cpp's counts of the prompt's tokens: those that it computed, and those that were cached."""

    prompt_n: int = 0
    cache_n: int = 0


class ChatResponse(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


def read_response(data: bytes) -> ChatResponse:
    try:
        return msgspec.json.decode(data, type=ChatResponse)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise BadResponse(f"The worker's response is not a chat completion: {error}") from None


def error_message(document: Any) -> str | None:
    """Engines put it in different fields."""
    match document:
        case str():
            return document
        case {"error": inner} | {"message": inner} | {"detail": inner}:
            return error_message(inner)
    return None


def read_refusal(response: WorkerResponse) -> tuple[str, Any]:
    """The engine's own message, and its body if that is JSON."""
    body = None
    with suppress(ValueError):
        body = load_json(response.content.decode())
    return (error_message(body) or response.message)[:2000], body


class ChatReader:
    """Takes the place of the client's connection: it parses what the proxy writes, and passes it to an encoder."""

    def __init__(self, client: Reply, encoder: Encoder[ChoiceState]) -> None:
        self._client = client
        self._encoder = encoder
        self._choice = ChoiceState()
        self._has_opened = False
        self._calls = CallPieces()
        #: What came in the middle of a call, and follows it.
        self._held: list[Delta] = []

    @property
    def begun(self) -> bool:
        return self._client.begun

    async def respond(self, status: int, body: bytes, headers: Headers) -> None:
        response = read_response(body)
        if not response.choices or not (message := response.choices[0].message):
            raise BadResponse("The worker's response has no message")
        self._update_choice(response)
        output = _delta(message)
        output.calls = [_whole(call) for call in message.tool_calls or ()]
        await self._client.respond(status, msgspec.json.encode(self._encoder.whole([self._choice], [output])), headers)

    def begin(self, status: int, headers: Headers) -> None:
        self._client.begin(status, headers)

    async def write(self, data: bytes) -> None:
        if events := self._translate(data):
            await self._client.write(events)

    async def end(self, data: bytes = b"") -> None:
        events = self._translate(data) + self._opening()
        self._calls.finish(last := Delta())
        events += b"".join(self._encoder.chunk(self._choice, delta) for delta in (last, *self._held))
        await self._client.end(events + self._encoder.closing([self._choice]))

    def _translate(self, data: bytes) -> bytes:
        events = b""
        for line in _DATA.findall(data):
            if line.strip() in (b"[DONE]", b""):
                continue
            response = read_response(line)
            if response.error:
                raise EngineError(f"The worker failed: {(error_message(response.error) or 'it gave no reason')[:500]}")
            self._update_choice(response)
            for message in filter(None, (choice.delta for choice in response.choices or ())):
                # The opening waits for output, since a first chunk with only the role may lack the counts.
                if (delta := self._read_delta(message)).reasoning or delta.text or message.tool_calls:
                    events += self._opening() + self._encoder.chunk(self._choice, delta)
        return events

    def _read_delta(self, message: _Message) -> Delta:
        delta = _delta(message)
        if self._calls.is_streaming and (delta.text or delta.reasoning):
            # Engines send the line break between two calls as text.
            self._held += [delta] if self._held or (delta.text + delta.reasoning).strip() else []
            delta = Delta()
        for call in message.tool_calls or ():
            function = call.function or _Function()
            self._calls.add(call.index, call.id, function.name, function.written_arguments)
        self._calls.pass_on(delta)
        return delta

    def _opening(self) -> bytes:
        has_opened, self._has_opened = self._has_opened, True
        return b"" if has_opened else self._encoder.opening([self._choice])

    def _update_choice(self, response: ChatResponse) -> None:
        state = self._choice
        if usage := response.usage:
            state.prompt_tokens, state.tokens = usage.prompt_tokens or 0, usage.completion_tokens or 0
            state.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
        elif (timings := response.timings) and not state.prompt_tokens:
            state.prompt_tokens, state.cached_tokens = timings.prompt_n + timings.cache_n, timings.cache_n
        for choice in response.choices or ():
            if choice.finish_reason or choice.message:
                state.finish_reason, state.matched_stop = (
                    choice.finish_reason,
                    choice.matched_stop or choice.stop_reason,
                )


def _delta(message: _Message) -> Delta:
    content = message.content or ""
    text = content if isinstance(content, str) else "".join(part.text or "" for part in content)
    return Delta(message.reasoning_content or message.reasoning or "", text)


def _whole(call: _Call) -> ToolCall:
    function = call.function or _Function()
    return ToolCall(function.name or "", function.written_arguments, call.id or new_call_id())
