"""A response's output items, each with the events that stream it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from corral.gateway.apis.responses.tools import CUSTOM_ARGUMENT, Json, ToolName
from corral.prompts.parsers.base import load_json

#: An event's type after `response.`, and its own fields.
Event = tuple[str, Json]


class OutputItem(ABC):
    type: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def document(self, status: str) -> Json:
        return {"id": self.id, "type": self.type, "status": status, **self._fields()}

    def begin(self) -> Sequence[Event]:
        return ()

    def add(self, piece: str) -> Sequence[Event]:
        self._pieces.append(piece)
        return self._delta(piece)

    def end(self) -> Sequence[Event]:
        return ()

    def _delta(self, piece: str) -> Sequence[Event]:
        return ()

    @abstractmethod
    def _fields(self) -> Json: ...


class _TextItem(OutputItem):
    """It has one content part."""

    part_type: ClassVar[str]

    def begin(self) -> Sequence[Event]:
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def end(self) -> Sequence[Event]:
        part = self._part()
        whole: Json = {name: part[name] for name in ("text", "logprobs") if name in part}
        return [
            (f"{self.part_type}.done", {"content_index": 0, **whole}),
            ("content_part.done", {"content_index": 0, "part": part}),
        ]

    def _content(self) -> list[Json]:
        return [self._part()] if self._pieces else []

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}


class Thought(_TextItem):
    type, id_prefix, part_type = "reasoning", "rs", "reasoning_text"

    def _delta(self, piece: str) -> Sequence[Event]:
        return [("reasoning_text.delta", {"content_index": 0, "delta": piece})]

    def _fields(self) -> Json:
        return {"summary": [], "content": self._content()}


class SummarizedThought(Thought):
    """For a client that asks for a summary. No model here writes one, so it is the whole thought."""

    def begin(self) -> Sequence[Event]:
        return [*super().begin(), ("reasoning_summary_part.added", {"summary_index": 0, "part": self._summary()})]

    def end(self) -> Sequence[Event]:
        return [
            *super().end(),
            ("reasoning_summary_text.done", {"summary_index": 0, "text": self.text}),
            ("reasoning_summary_part.done", {"summary_index": 0, "part": self._summary()}),
        ]

    def _delta(self, piece: str) -> Sequence[Event]:
        return [*super()._delta(piece), ("reasoning_summary_text.delta", {"summary_index": 0, "delta": piece})]

    def _fields(self) -> Json:
        return super()._fields() | {"summary": [self._summary()] if self._pieces else []}

    def _summary(self) -> Json:
        return {"type": "summary_text", "text": self.text}


class Message(_TextItem):
    type, id_prefix, part_type = "message", "msg", "output_text"

    def __init__(self, unsent_logprobs: list[Json]) -> None:
        """Each piece takes what is in `unsent_logprobs` by then."""
        super().__init__()
        self._unsent, self._logprobs = unsent_logprobs, list[Json]()

    def _delta(self, piece: str) -> Sequence[Event]:
        logprobs = self._unsent.copy()
        self._unsent.clear()
        self._logprobs += logprobs
        return [("output_text.delta", {"content_index": 0, "delta": piece, "logprobs": logprobs})]

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self._logprobs}

    def _fields(self) -> Json:
        return {"role": "assistant", "content": self._content()}


class Call(OutputItem):
    """Its pieces are those of a function's arguments."""

    def __init__(self, tool: ToolName, call_id: str) -> None:
        super().__init__()
        self._tool, self._call_id = tool, call_id

    def _parsed_arguments(self) -> Any:
        """None until they are whole."""
        with suppress(ValueError):
            return load_json(self.text)

    def _fields(self) -> Json:
        namespace = {"namespace": self._tool.namespace} if self._tool.namespace else {}
        return {"call_id": self._call_id, "name": self._tool.name, **namespace}


class FunctionCall(Call):
    type, id_prefix = "function_call", "fc"

    def end(self) -> Sequence[Event]:
        # Clients parse the arguments, even of a function that takes none.
        filler = () if self._pieces else self.add("{}")
        return [*filler, ("function_call_arguments.done", {"name": self._tool.name, "arguments": self.text})]

    def _delta(self, piece: str) -> Sequence[Event]:
        return [("function_call_arguments.delta", {"delta": piece})]

    def _fields(self) -> Json:
        return super()._fields() | {"arguments": self.text}


class CustomCall(Call):
    """Its input is a string inside the arguments, so it is sent once they are whole."""

    type, id_prefix = "custom_tool_call", "ctc"

    def end(self) -> Sequence[Event]:
        text = self._input()
        return [("custom_tool_call_input.delta", {"delta": text}), ("custom_tool_call_input.done", {"input": text})]

    def _input(self) -> str:
        arguments = self._parsed_arguments()
        given = arguments.get(CUSTOM_ARGUMENT) if isinstance(arguments, dict) else None
        return given if isinstance(given, str) else self.text

    def _fields(self) -> Json:
        return super()._fields() | {"input": self._input()}


class ToolSearchCall(Call):
    type, id_prefix = "tool_search_call", "tsc"

    def _fields(self) -> Json:
        return {"call_id": self._call_id, "execution": "client", "arguments": self._parsed_arguments() or {}}


def new_call(tool: ToolName, call_id: str) -> Call:
    kinds: dict[str, type[Call]] = {"function": FunctionCall, "custom": CustomCall, "tool_search": ToolSearchCall}
    return kinds[tool.kind](tool, call_id)
