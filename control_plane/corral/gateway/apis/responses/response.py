"""The encoder from deltas to a response, whole or streamed."""

import time
import uuid
from collections.abc import Sequence
from itertools import count
from typing import Any

import msgspec

from corral.gateway.apis.openai import finite
from corral.gateway.apis.responses.output_items import (
    Event,
    Message,
    OutputItem,
    SummarizedThought,
    Thought,
    new_call,
)
from corral.gateway.apis.responses.request import Reasoning, ResponsesRequest, Text, Translation
from corral.gateway.apis.responses.tools import Json, is_web_search
from corral.gateway.exchange import sse
from corral.gateway.generation.output import Choice, ChoiceState, Delta
from corral.gateway.generation.preprocess import PreparedRequest
from corral.prompts.parsers.base import ToolCall

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class ResponsesEncoder:
    """One item is open at a time. A whole response is a stream whose events are dropped, so the two cannot differ."""

    def __init__(self, translation: Translation, prepared: PreparedRequest | None = None) -> None:
        """There is a `prepared` request if the worker takes token ids."""
        self.id = f"resp_{uuid.uuid4().hex}"
        self._tools, self._prepared = translation.tools, prepared
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time())}
        self._head |= _settings(translation.request, prepared)
        self._new_thought = SummarizedThought if (translation.request.reasoning or Reasoning()).summary else Thought
        self._shows_reasoning = translation.request.include_reasoning is not False
        self._output: list[Json] = []
        self._open: OutputItem | None = None
        self._call_numbers = count()
        #: Whether the open item is a call that lacks its last piece.
        self._is_unfinished = False
        self._logprobs: list[Json] = []
        self._sequence = count()
        self._events: list[bytes] = []

    def opening(self, choices: Sequence[ChoiceState]) -> bytes:
        for kind in ("created", "in_progress"):
            self._emit(kind, response=self._response("in_progress"))
        return self._flush()

    def chunk(self, choice: ChoiceState, delta: Delta) -> bytes:
        self._read(delta)
        return self._flush()

    def closing(self, choices: Sequence[ChoiceState]) -> bytes:
        response = self._finish(choices[0])
        self._emit(response["status"], response=response)
        return self._flush()

    def whole(self, choices: Sequence[ChoiceState], outputs: Sequence[Delta]) -> Json:
        self._read(outputs[0])
        return self._finish(choices[0])

    def _read(self, delta: Delta) -> None:
        for token, value, alternatives in delta.logprobs:
            top = [self._logprob(*other) for other in alternatives]
            self._logprobs.append(self._logprob(token, value) | {"top_logprobs": top})
        if (piece := delta.continued_call) and self._open:
            self._add_arguments(self._open, piece)
        if delta.reasoning and self._shows_reasoning:
            self._add(self._open if isinstance(self._open, Thought) else self._new_thought(), delta.reasoning)
        if delta.text:
            self._add(self._open if isinstance(self._open, Message) else Message(self._logprobs), delta.text)
        for call in delta.new_calls:
            call_id = self._prepared.call_id(call, next(self._call_numbers)) if self._prepared else call.id
            self._add_arguments(new_call(self._tools.name_of(call.name), call_id), call)

    def _add_arguments(self, call: OutputItem, piece: ToolCall) -> None:
        self._add(call, piece.arguments)
        self._is_unfinished = not piece.is_last

    def _add(self, item: OutputItem, piece: str) -> None:
        if item is not self._open:
            self._close("completed")
            self._open = item
            self._emit("output_item.added", output_index=len(self._output), item=item.document("in_progress"))
            self._emit_for(item, item.begin())
        if piece:
            self._emit_for(item, item.add(piece))

    def _close(self, status: str) -> None:
        if item := self._open:
            status, self._is_unfinished = "incomplete" if self._is_unfinished else status, False
            self._emit_for(item, item.end())
            self._emit("output_item.done", output_index=len(self._output), item=(document := item.document(status)))
            self._output.append(document)
            self._open = None

    def _finish(self, choice: ChoiceState) -> Json:
        reason = _INCOMPLETE_REASONS.get(choice.finish_reason or "")
        status = "incomplete" if reason else "completed"
        self._close(status)
        ending = {"incomplete_details": {"reason": reason}} if reason else {"completed_at": int(time.time())}
        return self._response(status) | ending | {"usage": _usage(choice)}

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": self._output, **unknown}

    def _logprob(self, token: int, value: float | None) -> Json:
        assert self._prepared
        raw = self._prepared.preprocessor.tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": finite(value), "bytes": list(raw)}

    def _emit_for(self, item: OutputItem, events: Sequence[Event]) -> None:
        for kind, fields in events:
            self._emit(kind, item_id=item.id, output_index=len(self._output), **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append(event(f"response.{kind}", next(self._sequence), **fields))

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def event(kind: str, sequence_number: int, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), sse({"type": kind, "sequence_number": sequence_number, **fields}))


def _settings(request: ResponsesRequest, prepared: PreparedRequest | None) -> Json:
    """What a response repeats of its request, as it was applied."""
    sampling = {name: getattr(prepared.sampling if prepared else request, name) for name in _NEUTRAL_SAMPLING}
    unset = dict.fromkeys(("description", "parameters", "strict"))
    tools = [unset | t if t.get("type") == "function" else t for t in request.tools or () if not is_web_search(t)]
    return {
        "model": request.model,
        "instructions": request.instructions,
        "previous_response_id": None,
        "store": request.store is not False,
        "max_output_tokens": request.max_output_tokens,
        **_NEUTRAL_SAMPLING | {name: value for name, value in sampling.items() if value is not None},
        "top_logprobs": request.top_logprobs or 0,
        # Encoded once, since three events have them.
        "tools": msgspec.Raw(msgspec.json.encode(tools)),
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "max_tool_calls": request.max_tool_calls,
        "text": _text(request.text or Text()),
        "reasoning": request.reasoning or Reasoning(),
        "metadata": request.metadata or {},
        "prompt_cache_key": request.prompt_cache_key,
        "safety_identifier": request.safety_identifier,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
    }


def _text(text: Text) -> Json:
    wanted = text.format
    if wanted and wanted.type == "json_schema":
        shown = msgspec.structs.asdict(wanted) | {"strict": bool(wanted.strict)}
    else:
        shown = {"type": wanted.type if wanted else "text"}
    return {"format": shown, "verbosity": text.verbosity or "medium"}


def _usage(choice: ChoiceState) -> Json:
    return {
        "input_tokens": choice.prompt_tokens,
        "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": choice.tokens,
        "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens if isinstance(choice, Choice) else 0},
        "total_tokens": choice.prompt_tokens + choice.tokens,
    }
