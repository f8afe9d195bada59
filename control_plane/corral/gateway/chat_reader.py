"""Reading an HTTP worker's chat completion as typed deltas, for an API that the worker does not serve itself."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from corral.domain.engine_errors import BadResponse, EngineError
from corral.gateway.exchange import Headers, Reply
from corral.gateway.generation.output import ChoiceState, Delta, Encoder
from corral.prompts.parsers.base import ToolCall

_DATA = re.compile(rb"^data: ?(.+?)\r?$", re.MULTILINE)


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct):
    function: _Function
    index: int | None = None
    id: str | None = None


class _Message(Struct):
    content: str | None = None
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
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class ChatResponse(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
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


class ChatReader:
    """Takes the place of the client's connection: it parses what the proxy writes, and passes it to an encoder."""

    def __init__(self, client: Reply, encoder: Encoder[ChoiceState]) -> None:
        self._client = client
        self._encoder = encoder
        self._choice = ChoiceState()
        self._has_opened = False
        #: Each tool call's pieces, which are joined at the end.
        self._calls: dict[int, list[_Call]] = {}

    @property
    def begun(self) -> bool:
        return self._client.begun

    async def respond(self, status: int, body: bytes, headers: Headers) -> None:
        response = read_response(body)
        if not response.choices or not (message := response.choices[0].message):
            raise BadResponse("The worker's response has no message")
        self._update_choice(response)
        output = _delta(message)
        output.calls = [_joined([call]) for call in message.tool_calls or ()]
        await self._client.respond(status, msgspec.json.encode(self._encoder.whole([self._choice], [output])), headers)

    def begin(self, status: int, headers: Headers) -> None:
        self._client.begin(status, headers)

    async def write(self, data: bytes) -> None:
        if events := self._translate(data):
            await self._client.write(events)

    async def end(self, data: bytes = b"") -> None:
        events = self._translate(data) + self._opening()
        events += self._encoder.chunk(self._choice, Delta(calls=list(map(_joined, self._calls.values()))))
        await self._client.end(events + self._encoder.closing([self._choice]))

    def _translate(self, data: bytes) -> bytes:
        events = b""
        for line in _DATA.findall(data):
            if line.strip() == b"[DONE]":
                continue
            response = read_response(line)
            if response.error:
                raise EngineError(f"The worker failed: {(error_message(response.error) or 'it gave no reason')[:500]}")
            self._update_choice(response)
            events += self._opening()
            for message in filter(None, (choice.delta for choice in response.choices or ())):
                events += self._encoder.chunk(self._choice, _delta(message))
                for call in message.tool_calls or ():
                    # Without an index, a name begins the next call.
                    number = len(self._calls) - (not call.function.name) if call.index is None else call.index
                    self._calls.setdefault(number, []).append(call)
        return events

    def _opening(self) -> bytes:
        has_opened, self._has_opened = self._has_opened, True
        return b"" if has_opened else self._encoder.opening([self._choice])

    def _update_choice(self, response: ChatResponse) -> None:
        state = self._choice
        if usage := response.usage:
            state.prompt_tokens, state.tokens = usage.prompt_tokens, usage.completion_tokens or 0
            state.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
        for choice in response.choices or ():
            if choice.finish_reason or choice.message:
                state.finish_reason, state.matched_stop = (
                    choice.finish_reason,
                    choice.matched_stop or choice.stop_reason,
                )


def _delta(message: _Message) -> Delta:
    return Delta(message.reasoning_content or message.reasoning or "", message.content or "")


def _joined(pieces: list[_Call]) -> ToolCall:
    name = next((piece.function.name for piece in pieces if piece.function.name), "")
    return ToolCall(name, "".join(piece.function.arguments or "" for piece in pieces), pieces[0].id or "")
