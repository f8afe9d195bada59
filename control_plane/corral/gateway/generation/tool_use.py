"""Which tools a chat request offers, and whether the model must call one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from corral.domain.errors import InvalidRequest
from corral.engines.inference import Constraint
from corral.gateway.generation.request import Tool, unsupported
from corral.prompts.constraints import Schema, calls_schema, check_schemas
from corral.prompts.parsers.base import ToolCall, load_json, make_call
from corral.prompts.parsers.tool_formats import read_json
from corral.prompts.parsers.tools import read_whole_calls

Mode = Literal["auto", "required", "named"]

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    #: Those that the prompt shows.
    offered: list[Tool]
    #: The parameters of those that may be called, by name.
    callable: dict[str, Schema]
    mode: Mode
    is_parallel: bool

    def constrain(self, wanted: Constraint | None) -> Constraint | None:
        """The constraint that enforces the choice of tools, given the one that the client wants for text."""
        if not self.callable or (self.mode == "auto" and wanted is None):
            return wanted
        if wanted and wanted.kind != "json_schema":
            raise InvalidRequest(
                f"{wanted.param} leaves no way to call tools; set tool_choice to none", param=wanted.param
            )
        check_schemas(list(self.callable.values()), "tools")
        parameters = {name: {"type": "object"} | schema for name, schema in self.callable.items()}
        if self.mode == "named":
            (schema,) = parameters.values()
        else:
            text_schema = load_json(wanted.text) if wanted and self.mode == "auto" else None
            schema = calls_schema(parameters, parallel=self.is_parallel, or_else=text_schema)
        param = wanted.param if wanted and self.mode == "auto" else "tool_choice"
        return Constraint("json_schema", msgspec.json.encode(schema).decode(), param)

    @property
    def read_constrained(self) -> Callable[[str], list[ToolCall]]:
        if self.mode == "named":
            return lambda text: [make_call(name, text) for name in self.callable]
        if self.mode == "required":
            return read_whole_calls
        return lambda text: read_json(text) if text.lstrip()[0] == "[" else []


def read_tool_use(tools: list[Tool], choice: str | dict[str, Any] | None, *, is_parallel: bool) -> ToolUse:
    parameters: dict[str, Schema] = {}
    for index, tool in enumerate(tools):
        name, schema = _read_tool(tool, f"tools[{index}]")
        if parameters.setdefault(name, schema) is not schema:
            raise InvalidRequest(f"Two tools have the name {name[:100]!r}", param=f"tools[{index}]")
    if choice == "none":
        return ToolUse([], {}, "auto", is_parallel)
    mode, names = _read_choice(choice, list(parameters))
    for name in names:
        if name not in parameters:
            raise InvalidRequest(f"tool_choice names {name[:100]!r}, which is not in tools", param="tool_choice")
    if mode == "required" and not names:
        raise InvalidRequest("tool_choice is required, and there are no tools", param="tool_choice")
    offered = [tool | {"function": _filled_in(tool["function"])} for tool in tools]
    return ToolUse(offered, {name: parameters[name] for name in names}, mode, is_parallel)


def _filled_in(function: dict[str, Any]) -> dict[str, Any]:
    """Templates take it for granted that a tool has parameters."""
    return function | {"parameters": function.get("parameters") or {}}


def _read_tool(tool: Tool, place: str) -> tuple[str, Schema]:
    match tool:
        case {"type": str(kind)} if kind != "function":
            raise unsupported(place, f"A tool of type {kind[:40]!r}")
        case {"function": {"name": str(name), **rest}} if name:
            if isinstance(parameters := rest.get("parameters") or dict(_NO_PARAMETERS), dict):
                return name, parameters
    raise InvalidRequest(f"{place} must have a function with a name, and parameters that are an object", param=place)


def _read_choice(choice: str | dict[str, Any] | None, names: list[str]) -> tuple[Mode, list[str]]:
    match choice:
        case None | "auto":
            return "auto", names
        case "required":
            return "required", names
        case {"function": {"name": str(name)}}:
            return "named", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            named = [_read_tool(tool if isinstance(tool, dict) else {}, "tool_choice")[0] for tool in allowed]
            return "auto" if mode == "auto" else "required", named
    raise InvalidRequest("tool_choice must be auto, none, required, or name a function", param="tool_choice")
