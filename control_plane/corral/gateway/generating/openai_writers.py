"""Answers in OpenAI's two forms."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from corral.engines.generation import Logprob
from corral.gateway.exchange import END_OF_STREAM, sse
from corral.gateway.generating.choice import Choice, Delta, count_prompts
from corral.gateway.generating.fields import StreamOptions
from corral.gateway.generating.task import Task
from corral.prompts.parsing.base import ToolCall

# JSON has no infinity. OpenAI writes this for a token that cannot be chosen.
_LEAST_LOGPROB = -9999.0


class _OpenAiWriter(ABC):
    def __init__(self, task: Task, options: StreamOptions | None, id_prefix: str, kinds: tuple[str, str]) -> None:
        self.id = f"{id_prefix}-{uuid.uuid4().hex}"
        self._task = task
        self._tokenizer = task.reader.tokenizer
        self._options = options or StreamOptions()
        head = {"id": self.id, "created": int(time.time()), "model": task.reader.model.id}
        self._whole_head, self._chunk_head = ({**head, "object": kind} for kind in kinds)

    @abstractmethod
    def _content(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        """A choice's fields, for an answer that is not streamed."""

    def whole(self, choices: Sequence[Choice], answers: Sequence[Delta]) -> dict[str, Any]:
        contents = [
            {"index": choice.index, **self._content(choice, answer), **_ending(choice)}
            for choice, answer in zip(choices, answers, strict=True)
        ]
        return {**self._whole_head, "choices": contents, "usage": self._usage(choices)}

    def closing(self, choices: Sequence[Choice]) -> bytes:
        if not self._options.include_usage:
            return END_OF_STREAM
        return sse({**self._chunk_head, "choices": [], "usage": self._usage(choices)}) + END_OF_STREAM

    def _event(self, choice: Choice, content: dict[str, Any]) -> bytes:
        event = {
            **self._chunk_head,
            "choices": [{"index": choice.index, "logprobs": None, "finish_reason": None, **content}],
        }
        if self._options.include_usage:
            event["usage"] = self._usage([choice]) if self._options.continuous_usage_stats else None
        return sse(event)

    def _usage(self, choices: Sequence[Choice]) -> dict[str, Any]:
        prompt, cached = count_prompts(choices, self._task.n)
        completion = sum(choice.tokens for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatWriter(_OpenAiWriter):
    def __init__(self, task: Task, options: StreamOptions | None, call_id: Callable[[ToolCall, int], str]) -> None:
        super().__init__(task, options, "chatcmpl", ("chat.completion", "chat.completion.chunk"))
        self._call_id = call_id
        self._is_plain = task.sampling.logprobs is None and not self._options.continuous_usage_stats
        #: By choice, an event of plain text: what stands before the text, and what after.
        self._frames: dict[int, list[bytes]] = {}

    def opening(self, choices: Sequence[Choice]) -> bytes:
        # All at once, since OpenAI's client needs each choice to appear after those before it.
        return b"".join(self._event(choice, {"delta": {"role": "assistant", "content": ""}}) for choice in choices)

    def chunk(self, choice: Choice, delta: Delta) -> bytes:
        if self._is_plain and delta.text and not (delta.reasoning or delta.calls or choice.finish_reason):
            before, after = self._frames.get(choice.index) or self._frame(choice)
            return before + msgspec.json.encode(delta.text) + after
        new: dict[str, Any] = {}
        if delta.reasoning:
            new["reasoning_content"] = delta.reasoning
        if delta.text:
            new["content"] = delta.text
        if delta.calls:
            numbered = enumerate(delta.calls, choice.calls - len(delta.calls))
            new["tool_calls"] = [{"index": index, **self._call(call, index)} for index, call in numbered]
        events = (
            self._event(choice, {"delta": new, "logprobs": self._logprobs(delta)}) if new or delta.logprobs else b""
        )
        return events + self._event(choice, {"delta": {}, **_ending(choice)}) if choice.finish_reason else events

    def _frame(self, choice: Choice) -> list[bytes]:
        self._frames[choice.index] = self._event(choice, {"delta": {"content": "\0"}}).rsplit(b'"\\u0000"', 1)
        return self._frames[choice.index]

    def _content(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": delta.text or (None if delta.calls else "")}
        message["reasoning_content"] = delta.reasoning or None
        if delta.calls:
            message["tool_calls"] = [self._call(call, index) for index, call in enumerate(delta.calls)]
        return {"message": message, "logprobs": self._logprobs(delta)}

    def _usage(self, choices: Sequence[Choice]) -> dict[str, Any]:
        details = {"reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)}
        return super()._usage(choices) | {"completion_tokens_details": details}

    def _call(self, call: ToolCall, index: int) -> dict[str, Any]:
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": self._call_id(call, index), "type": "function", "function": function}

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        if self._task.sampling.logprobs is None:
            return None
        entries = [
            self._logprob(token, value) | {"top_logprobs": [self._logprob(*other) for other in alternatives]}
            for token, value, alternatives in delta.logprobs
        ]
        return {"content": entries}

    def _logprob(self, token: int, value: float | None) -> dict[str, Any]:
        raw = self._tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": finite(value), "bytes": list(raw)}


class CompletionWriter(_OpenAiWriter):
    def __init__(self, task: Task, options: StreamOptions | None, *, echo: bool) -> None:
        super().__init__(task, options, "cmpl", ("text_completion", "text_completion"))
        self._echo = echo
        self._offsets: dict[int, _Offset] = defaultdict(_Offset)

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def chunk(self, choice: Choice, delta: Delta) -> bytes:
        content = self._content(choice, delta)
        events = self._event(choice, content) if content["text"] or delta.logprobs else b""
        return events + self._event(choice, {"text": "", **_ending(choice)}) if choice.finish_reason else events

    def _content(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        text, entries = delta.text, [*delta.prompt_logprobs, *delta.logprobs]
        if self._echo and delta.is_first:
            prompt, skip = choice.prompt, self._task.fields.skip_special_tokens is not False
            text = (prompt.text or self._tokenizer.decode(prompt.ids, skip_special_tokens=skip)) + text
        logprobs = (
            None if self._task.sampling.logprobs is None else self._logprobs(entries, self._offsets[choice.index])
        )
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, entries: Sequence[Logprob], offset: "_Offset") -> dict[str, Any]:
        hidden, read = self._task.hidden_tokens, self._tokenizer.token_bytes
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [finite(entry.value) for entry in entries],
            "top_logprobs": [None if entry.value is None else self._alternatives(entry) for entry in entries],
            "text_offset": [offset.advance(b"" if entry.token in hidden else read(entry.token)) for entry in entries],
        }

    def _alternatives(self, entry: Logprob) -> dict[str, float | None]:
        return {self._name(token): finite(value) for token, value in [*entry.alternatives, (entry.token, entry.value)]}

    def _name(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class _Offset:
    """Counts characters, of which a token may have only a part."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def advance(self, raw: bytes) -> int:
        start, self._characters = self._characters, self._characters + len(self._decoder.decode(raw))
        return start


def finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _ending(choice: Choice) -> dict[str, Any]:
    reason = "tool_calls" if choice.calls and choice.finish_reason == "stop" else choice.finish_reason
    return {"finish_reason": reason, "matched_stop": choice.matched_stop}
