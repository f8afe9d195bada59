"""OpenAI responses, built from text and a finish."""

import time
import uuid
from typing import Any

from corral.engines.base import Finish
from corral.gateway.exchange import END_OF_STREAM, sse


class ResponseBuilder:
    def __init__(self, model: str, prompt_tokens: int, *, is_chat: bool, include_usage: bool) -> None:
        self.id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens
        self._is_chat = is_chat
        self._include_usage = include_usage

    def whole(self, text: str, finish: Finish) -> dict[str, Any]:
        content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {
            **self._head,
            "object": kind,
            "choices": [_choice(content, finish)],
            "usage": self._usage(finish),
        }

    def opening(self) -> bytes:
        return self._chunk([_choice({"delta": {"role": "assistant", "content": ""}})]) if self._is_chat else b""

    def delta(self, text: str) -> bytes:
        return self._chunk([_choice({"delta": {"content": text}} if self._is_chat else {"text": text})])

    def closing(self, finish: Finish) -> bytes:
        last = self._chunk([_choice({"delta": {}} if self._is_chat else {"text": ""}, finish)])
        usage = self._chunk([], self._usage(finish)) if self._include_usage else b""
        return last + usage + END_OF_STREAM

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> bytes:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        chunk = {**self._head, "object": kind, "choices": choices}
        return sse(chunk | {"usage": usage} if self._include_usage else chunk)

    def _usage(self, finish: Finish) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": finish.completion_tokens,
            "total_tokens": self._prompt_tokens + finish.completion_tokens,
        }


def _choice(content: dict[str, Any], finish: Finish | None = None) -> dict[str, Any]:
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish and finish.reason}
    return choice | {"matched_stop": finish.matched_stop} if finish else choice
