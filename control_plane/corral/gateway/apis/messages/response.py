"""The encoder from deltas to a Messages response, whole or streamed."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from corral.domain.engine_errors import BadResponse
from corral.domain.errors import CorralError
from corral.gateway.apis.messages.request import Json, MessagesRequest
from corral.gateway.exchange import ErrorFormat, sse
from corral.gateway.generation.output import ChoiceState, Delta
from corral.prompts.parsers.base import ToolCall, load_json, make_call

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
#: Anthropic's schema requires these, and allows null.
_UNKNOWN_USAGE = dict.fromkeys(
    ("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier")
)


class MessagesEncoder:
    def __init__(self, request: MessagesRequest, call_id: Callable[[ToolCall, int], str]) -> None:
        self.id = f"msg_{uuid.uuid4().hex}"
        self._request = request
        self._call_id = call_id
        #: The type of the block that is open.
        self._open: str | None = None
        self._blocks = 0
        #: Whole calls are sent after all text, unless one that comes in pieces follows them.
        self._held_calls: list[ToolCall] = []
        self._call_numbers = count()
        self._has_calls = False
        self._unfinished_calls = 0

    def opening(self, choices: Sequence[ChoiceState]) -> bytes:
        return _event("message_start", message=self._message(choices[0]))

    def chunk(self, choice: ChoiceState, delta: Delta) -> bytes:
        events = b""
        if self._request.only_prefills:
            return events
        if piece := delta.continued_call:
            events += self._add_arguments(piece)
        if delta.reasoning and self._request.shows_thinking:
            events += self._add(_thinking(""), {"type": "thinking_delta", "thinking": delta.reasoning})
        if delta.text:
            events += self._add_text(delta.text)
        for call in delta.new_calls:
            if call.is_last:
                self._held_calls.append(call)
            else:
                events += self._release_calls() + self._begin_call(call)
        return events

    def closing(self, choices: Sequence[ChoiceState]) -> bytes:
        if self._unfinished_calls and choices[0].finish_reason != "length":
            # Anthropic's clients read unfinished JSON as far as it goes, and would run the call without an argument.
            error = BadResponse("The model's tool call proved malformed after a part of it was sent")
            return ANTHROPIC_ERRORS.last_events(_error_body(error))
        events = self._release_calls() + self._close_block()
        events += _event("message_delta", delta=self._stop(choices[0]), usage=self._usage(choices[0]))
        return events + _event("message_stop")

    def whole(self, choices: Sequence[ChoiceState], outputs: Sequence[Delta]) -> Json:
        (choice,), (output,) = choices, outputs
        if self._request.only_prefills:
            return self._message(choice) | self._stop(choice)
        blocks = [_thinking(output.reasoning)] if output.reasoning and self._request.shows_thinking else []
        blocks += [_text(output.text)] if output.text else []
        for call in output.calls:
            if checked := _checked(call):
                blocks.append(self._tool_use(checked) | {"input": load_json(checked.arguments)})
                self._has_calls = True
            else:
                blocks.append(_text(_as_text(call)))
        return self._message(choice) | {"content": blocks} | self._stop(choice)

    def _release_calls(self) -> bytes:
        events, calls, self._held_calls = b"", self._held_calls, []
        for call in calls:
            events += self._begin_call(checked) if (checked := _checked(call)) else self._add_text(_as_text(call))
        return events

    def _begin_call(self, call: ToolCall) -> bytes:
        return self._open_block(self._tool_use(call)) + self._add_arguments(call)

    def _add_arguments(self, piece: ToolCall) -> bytes:
        self._has_calls |= piece.is_last
        self._unfinished_calls += piece.is_first - piece.is_last
        return self._delta({"type": "input_json_delta", "partial_json": piece.arguments})

    def _tool_use(self, call: ToolCall) -> Json:
        call_id = self._call_id(call, next(self._call_numbers))
        return {"type": "tool_use", "id": call_id, "name": call.name, "input": {}, "caller": {"type": "direct"}}

    def _add_text(self, text: str) -> bytes:
        return self._add(_text(""), {"type": "text_delta", "text": text})

    def _add(self, empty_block: Json, delta: Json) -> bytes:
        return (b"" if self._open == empty_block["type"] else self._open_block(empty_block)) + self._delta(delta)

    def _open_block(self, block: Json) -> bytes:
        events = self._close_block() + _event("content_block_start", index=self._blocks, content_block=block)
        self._open, self._blocks = block["type"], self._blocks + 1
        return events

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._blocks - 1, delta=delta)

    def _close_block(self) -> bytes:
        return b"" if self._open is None else _event("content_block_stop", index=self._blocks - 1)

    def _message(self, choice: ChoiceState) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._request.model}
        return {**head, "content": [], **_ending(None), "usage": self._usage(choice)}

    def _usage(self, choice: ChoiceState) -> Json:
        return {
            "input_tokens": choice.prompt_tokens - choice.cached_tokens,
            "cache_read_input_tokens": choice.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._request.only_prefills else choice.tokens,
            **_UNKNOWN_USAGE,
        }

    def _stop(self, choice: ChoiceState) -> Json:
        if self._request.only_prefills:
            return _ending("max_tokens")
        reason = _STOP_REASONS.get(choice.finish_reason or "") or ("tool_use" if self._has_calls else None)
        if reason is None and choice.matched_stop in (self._request.stop_sequences or ()):
            return _ending("stop_sequence", choice.matched_stop)
        return _ending(reason or "end_turn")


def _ending(reason: str | None, sequence: int | str | None = None) -> Json:
    return {"stop_reason": reason, "stop_sequence": sequence, "stop_details": None, "container": None}


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _text(text: str) -> Json:
    return {"type": "text", "text": text, "citations": None}


def _checked(call: ToolCall) -> ToolCall | None:
    """None for a malformed call, which only an HTTP worker sends."""
    try:
        return replace(make_call(call.name or None, call.arguments), id=call.id)
    except ValueError:
        return None


def _as_text(call: ToolCall) -> str:
    return f"{call.name}({call.arguments})"


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), sse({"type": kind, **fields}))


def _error_body(error: CorralError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": _error_message(error)}}


def _error_message(error: CorralError) -> str:
    """Claude Code knows a full context only by Anthropic's words. On the first it compacts, on the second asks less."""
    if (sizes := error.overflow) is None:
        return error.message
    prompt, limit = sizes.prompt_tokens, sizes.context_length
    if prompt >= limit or not sizes.max_tokens:
        return f"prompt is too long: {prompt} tokens > {min(limit, prompt - 1)} maximum"
    return f"input length and `max_tokens` exceed context limit: {prompt} + {sizes.max_tokens} > {limit}"


PING = _event("ping")
ANTHROPIC_ERRORS = ErrorFormat(_error_body, lambda body: b"event: error\n" + sse(body))
