"""/v1/chat/completions"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from corral.domain.errors import InvalidRequest
from corral.gateway.apis.base import BodyDecoder, Decoded, GeneratingApi
from corral.gateway.apis.openai import (
    OPENAI_REFUSALS,
    LogprobCounts,
    OpenAiEncoder,
    OpenAiFields,
    StreamOptions,
    ending_fields,
    finite,
)
from corral.gateway.generation.output import Choice, Delta
from corral.gateway.generation.preprocess import PreparedRequest
from corral.gateway.generation.request import Alternatives, Chat, GenerationRequest, TokenCount, Tool
from corral.prompts.parsers.base import ToolCall
from corral.prompts.template import Message


class ChatRequest(OpenAiFields):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    separate_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    include_reasoning: bool | None = None

    @property
    def output_logprobs(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


_DECODER = BodyDecoder(ChatRequest, {**OPENAI_REFUSALS, "echo": (False,), "add_special_tokens": (False,)})


class ChatApi(GeneratingApi):
    prompt_field = "messages"

    @staticmethod
    def decode(body: bytes) -> Decoded:
        fields = _DECODER.decode(body)
        return typed_request(fields), partial(
            ChatEncoder,
            options=fields.stream_options,
            counts=LogprobCounts(fields.output_logprobs, fields.prompt_logprobs),
            shows_reasoning=fields.include_reasoning is not False,
        )


def typed_request(fields: ChatRequest) -> GenerationRequest:
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
    effort = {"reasoning_effort": fields.reasoning_effort} if fields.reasoning_effort else {}
    chat = Chat(
        fields.messages,
        fields.tools or [],
        fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls is not False,
        template_variables=effort | (fields.chat_template_kwargs or {}),
        separate_reasoning=fields.separate_reasoning is not False,
        add_generation_prompt=fields.add_generation_prompt is not False,
        continue_final_message=bool(fields.continue_final_message),
    )
    return GenerationRequest(
        chat,
        fields,
        fields.max_completion_tokens or fields.max_tokens,
        bool(fields.stream),
        fields.engine_logprobs(fields.output_logprobs),
        prompt_logprobs=fields.prompt_logprobs is not None,
        prompt_logprobs_param="prompt_logprobs",
    )


class ChatEncoder(OpenAiEncoder):
    def __init__(
        self,
        prepared: PreparedRequest,
        options: StreamOptions | None,
        counts: LogprobCounts | None = None,
        *,
        shows_reasoning: bool = True,
    ) -> None:
        super().__init__(prepared, options, "chatcmpl", ("chat.completion", "chat.completion.chunk"), counts)
        self._shows_reasoning = shows_reasoning
        self._is_plain = prepared.sampling.logprobs is None and not self._options.continuous_usage_stats
        #: By choice, the bytes before and after the text in a plain event, so that each token encodes only its text.
        self._frames: dict[int, list[bytes]] = {}
        #: By choice, the index of its latest call.
        self._latest_calls: dict[int, int] = {}

    def whole(self, choices: Sequence[Choice], outputs: Sequence[Delta]) -> dict[str, Any]:
        return super().whole(choices, outputs) | self._prompt_logprobs(outputs[0])

    def opening(self, choices: Sequence[Choice]) -> bytes:
        # All at once, since OpenAI's client needs each choice to appear after those before it.
        return b"".join(self._event(choice, {"delta": {"role": "assistant", "content": ""}}) for choice in choices)

    def chunk(self, choice: Choice, delta: Delta) -> bytes:
        if self._is_plain and delta.text and not (delta.reasoning or delta.calls or choice.finish_reason):
            before, after = self._frames.get(choice.index) or self._frame(choice)
            return before + msgspec.json.encode(delta.text) + after
        new: dict[str, Any] = {}
        if delta.reasoning and self._shows_reasoning:
            new["reasoning_content"] = delta.reasoning
        if delta.text:
            new["content"] = delta.text
        if delta.calls:
            new["tool_calls"] = [self._call_piece(choice, piece) for piece in delta.calls]
        events = (
            self._event(choice, {"delta": new, "logprobs": self._logprobs(delta)}) if new or delta.logprobs else b""
        )
        return events + self._event(choice, {"delta": {}, **ending_fields(choice)}) if choice.finish_reason else events

    def _frame(self, choice: Choice) -> list[bytes]:
        self._frames[choice.index] = self._event(choice, {"delta": {"content": "\0"}}).rsplit(b'"\\u0000"', 1)
        return self._frames[choice.index]

    def _content(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": delta.text or (None if delta.calls else "")}
        message["refusal"] = None
        message["reasoning_content"] = delta.reasoning if delta.reasoning and self._shows_reasoning else None
        if delta.calls:
            message["tool_calls"] = [self._call(call, index) for index, call in enumerate(delta.calls)]
        return {"message": message, "logprobs": self._logprobs(delta)}

    def _usage(self, choices: Sequence[Choice]) -> dict[str, Any]:
        details = {"reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)}
        return super()._usage(choices) | {"completion_tokens_details": details}

    def _call_piece(self, choice: Choice, piece: ToolCall) -> dict[str, Any]:
        index = self._latest_calls[choice.index] = self._latest_calls.get(choice.index, -1) + piece.is_first
        fields = self._call(piece, index) if piece.is_first else {"function": {"arguments": piece.arguments}}
        return {"index": index, **fields}

    def _call(self, call: ToolCall, index: int) -> dict[str, Any]:
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": self._prepared.call_id(call, index), "type": "function", "function": function}

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        if (count := self._counts.output) is None:
            return None
        entries = [
            self._logprob(token, value) | {"top_logprobs": [self._logprob(*other) for other in alternatives[:count]]}
            for token, value, alternatives in delta.logprobs
        ]
        return {"content": entries}

    def _logprob(self, token: int, value: float | None) -> dict[str, Any]:
        raw = self._tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": finite(value), "bytes": list(raw)}
