"""From a chat answer to a Messages answer, whole or streamed."""

import re
import uuid
from typing import Any

import msgspec
from msgspec import Struct

from corral.engines.base import BadAnswer, EngineError
from corral.gateway.anthropic.requests import Json, MessagesRequest
from corral.gateway.exchange import Headers, Reply, named_event
from corral.prompts.parsing.base import load_json, make_call

_DATA = re.compile(rb"^data: ?(.+?)\r?$", re.MULTILINE)
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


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


class ChatAnswer(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def read_answer(data: bytes) -> ChatAnswer:
    try:
        return msgspec.json.decode(data, type=ChatAnswer)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise BadAnswer(f"The worker's answer is not a chat completion: {error}") from None


def error_message(document: Any) -> str | None:
    """Engines agree on no one place for it."""
    match document:
        case str():
            return document
        case {"error": inner} | {"message": inner} | {"detail": inner}:
            return error_message(inner)
    return None


class MessagesReply:
    """Takes the place of the client's connection, and translates what is written to it."""

    def __init__(self, client: Reply, request: MessagesRequest) -> None:
        self._client = client
        self._request = request
        self._id = f"msg_{uuid.uuid4().hex}"
        self._usage = _Usage()
        self._ending = _Choice()
        self._has_started = False
        #: The type of the block that is open.
        self._open: str | None = None
        self._blocks = 0
        #: Each call's pieces. They are held to the end, since a malformed one must become text.
        self._calls: dict[int, list[_Call]] = {}

    @property
    def begun(self) -> bool:
        return self._client.begun

    async def respond(self, status: int, body: bytes, headers: Headers) -> None:
        answer = read_answer(body)
        if not answer.choices or not answer.choices[0].message:
            raise BadAnswer("The worker's answer has no message")
        self._usage, self._ending, message = answer.usage or _Usage(), answer.choices[0], answer.choices[0].message
        thought = self._thought(message)
        blocks: list[Json] = [{"type": "thinking", "thinking": thought, "signature": ""}] if thought else []
        blocks += [{"type": "text", "text": message.content}] if message.content else []
        blocks += map(_whole_call, message.tool_calls or ())
        stop = self._stop(has_calls=any(block["type"] == "tool_use" for block in blocks))
        await self._client.respond(status, msgspec.json.encode(self._message() | {"content": blocks} | stop), headers)

    def begin(self, status: int, headers: Headers) -> None:
        self._client.begin(status, headers)

    async def write(self, data: bytes) -> None:
        if events := self._translate(data):
            await self._client.write(events)

    async def end(self, data: bytes = b"") -> None:
        events = self._translate(data) + self._start()
        blocks = [_whole_call(_joined(pieces)) for pieces in self._calls.values()]
        for block in blocks:
            if block["type"] == "text":
                events += self._translate_delta(_Message(block["text"]))
            else:
                arguments = msgspec.json.encode(block["input"]).decode()
                events += self._add(block | {"input": {}}, {"type": "input_json_delta", "partial_json": arguments})
        events += self._close_block()
        stop = self._stop(has_calls=any(block["type"] == "tool_use" for block in blocks))
        events += _event("message_delta", delta=stop, usage=self._message()["usage"]) + _event("message_stop")
        await self._client.end(events)

    def _translate(self, data: bytes) -> bytes:
        events = b""
        for line in _DATA.findall(data):
            if line.strip() == b"[DONE]":
                continue
            answer = read_answer(line)
            if answer.error:
                raise EngineError(f"The worker failed: {(error_message(answer.error) or 'it gave no reason')[:500]}")
            self._usage = answer.usage or self._usage
            events += self._start()
            for choice in answer.choices or ():
                self._ending = choice if choice.finish_reason else self._ending
                events += self._translate_delta(choice.delta or _Message())
        return events

    def _translate_delta(self, delta: _Message) -> bytes:
        events = b""
        if thought := self._thought(delta):
            events += self._add(
                {"type": "thinking", "thinking": "", "signature": ""}, {"type": "thinking_delta", "thinking": thought}
            )
        if delta.content:
            events += self._add({"type": "text", "text": ""}, {"type": "text_delta", "text": delta.content})
        for call in delta.tool_calls or ():
            # Without an index, a name begins the next call.
            number = len(self._calls) - (not call.function.name) if call.index is None else call.index
            self._calls.setdefault(number, []).append(call)
        return events

    def _start(self) -> bytes:
        has_started, self._has_started = self._has_started, True
        return b"" if has_started else _event("message_start", message=self._message())

    def _add(self, empty_block: Json, delta: Json) -> bytes:
        events = b""
        if self._open != empty_block["type"] or self._open == "tool_use":
            events = self._close_block() + _event("content_block_start", index=self._blocks, content_block=empty_block)
            self._open, self._blocks = empty_block["type"], self._blocks + 1
        return events + _event("content_block_delta", index=self._blocks - 1, delta=delta)

    def _close_block(self) -> bytes:
        return b"" if self._open is None else _event("content_block_stop", index=self._blocks - 1)

    def _thought(self, message: _Message) -> str | None:
        return (message.reasoning_content or message.reasoning) if self._request.shows_thinking else None

    def _message(self) -> Json:
        cached = (self._usage.prompt_tokens_details or _Details()).cached_tokens or 0
        usage = {
            "input_tokens": self._usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._usage.completion_tokens or 0,
        }
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._request.model}
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _stop(self, *, has_calls: bool) -> Json:
        reason = _STOP_REASONS.get(self._ending.finish_reason or "") or ("tool_use" if has_calls else None)
        matched = self._ending.matched_stop or self._ending.stop_reason
        if reason is None and matched in (self._request.stop_sequences or ()):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def _joined(pieces: list[_Call]) -> _Call:
    name = next((piece.function.name for piece in pieces if piece.function.name), None)
    return _Call(_Function(name, "".join(piece.function.arguments or "" for piece in pieces)), id=pieces[0].id)


def _whole_call(call: _Call) -> Json:
    try:
        made = make_call(call.function.name, call.function.arguments or "")
    except ValueError:
        return {"type": "text", "text": f"{call.function.name}({call.function.arguments})"}
    return {"type": "tool_use", "id": call.id or made.id, "name": made.name, "input": load_json(made.arguments)}


def _event(kind: str, **fields: Any) -> bytes:
    return named_event({"type": kind, **fields})
