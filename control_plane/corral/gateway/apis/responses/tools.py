"""The Responses API's tools as chat functions, which is all that a chat template knows."""

from typing import Any, Literal, NamedTuple

from corral.domain.engine_errors import Unsupported
from corral.domain.errors import InvalidRequest

Json = dict[str, Any]
Kind = Literal["function", "custom", "tool_search"]

#: The one argument of the function that stands for a custom tool.
CUSTOM_ARGUMENT = "input"
TOOL_SEARCH = "tool_search"
# Each function in a namespace repeats the namespace's name and description.
_MAX_NAME_CHARACTERS = 256
_MAX_REPEATED_CHARACTERS = 16_000_000
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [CUSTOM_ARGUMENT],
}


class ToolName(NamedTuple):
    """A tool as the client knows it."""

    kind: Kind
    name: str
    namespace: str | None = None

    @property
    def function(self) -> str:
        """The name that the model sees."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Tools:
    def __init__(self) -> None:
        #: Both by the function's name.
        self._names: dict[str, ToolName] = {}
        self._functions: dict[str, Json] = {}
        self._repeated_characters = 0

    @property
    def functions(self) -> list[Json]:
        return [{"type": "function", "function": function} for function in self._functions.values()]

    def name_of(self, function: str) -> ToolName:
        return self._names.get(function) or ToolName("function", function)

    def add(self, tools: list[Any], place: str) -> None:
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(inner)}:
                    about = _description(tool)
                    self._repeated_characters += len(about) * len(inner)
                    if self._repeated_characters > _MAX_REPEATED_CHARACTERS:
                        message = f"Namespaces' descriptions, once for each tool, pass {_MAX_REPEATED_CHARACTERS}"
                        raise InvalidRequest(f"{message} characters", code="context_length_exceeded", param=place)
                    for number, one in enumerate(inner):
                        self._add(one, f"{place}[{index}].tools[{number}]", namespace, about)
                case _ if not is_web_search(tool):
                    self._add(tool, f"{place}[{index}]", None, "")

    def chat_choice(self, choice: str | Json) -> str | Json:
        match choice:
            case "auto" | "none" | "required":
                return choice
            case {"type": "allowed_tools", "tools": list(allowed), **rest}:
                if (mode := rest.get("mode") or "auto") == "none":
                    return "none"
                functions = [self._chosen(tool) for tool in allowed if not is_web_search(tool)]
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}
        return self._chosen(choice)

    def _chosen(self, choice: Any) -> Json:
        match choice:
            case {"type": "function" | "custom", "name": str(name)}:
                function = ToolName("function", name, choice.get("namespace")).function
            case {"type": "tool_search"}:
                function = TOOL_SEARCH
            case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
                raise unsupported("tool_choice", f"A choice of type {kind[:40]!r}")
            case _:
                raise InvalidRequest("tool_choice must be auto, none, required, or name a tool", param="tool_choice")
        if function not in self._names:
            raise InvalidRequest(f"tool_choice names {function[:100]!r}, which is not in tools", param="tool_choice")
        return {"type": "function", "function": {"name": function}}

    def _add(self, tool: Any, place: str, namespace: str | None, about: str) -> None:
        match tool:
            case {"type": "function", "name": str(given)} if given:
                name, parameters = ToolName("function", given, namespace), tool.get("parameters")
            case {"type": "custom", "name": str(given)} if given:
                name, parameters = ToolName("custom", given, namespace), _CUSTOM_PARAMETERS
            case {"type": "tool_search", "execution": "client"}:
                name, parameters = ToolName("tool_search", TOOL_SEARCH), tool.get("parameters")
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                raise unsupported(place, f"A tool of type {kind[:40]!r} that the server runs")
            case _:
                raise InvalidRequest(f"{place} must have a type and a name, and a namespace its tools", param=place)
        if not isinstance(parameters, dict | None):
            raise InvalidRequest(f"{place}.parameters must be an object", param=f"{place}.parameters")
        if max(len(name.name), len(namespace or "")) > _MAX_NAME_CHARACTERS:
            raise InvalidRequest(f"A name in {place} has more than {_MAX_NAME_CHARACTERS} characters", param=place)
        # The same tool may come again, as when two searches find it.
        if self._names.setdefault(name.function, name) != name:
            raise InvalidRequest(f"Two tools have the name {name.function!r}", param=place)
        description = "\n\n".join(filter(None, (about, _description(tool), _grammar(tool))))
        fields = {"description": description, "parameters": parameters, "strict": tool.get("strict")}
        self._functions[name.function] = {"name": name.function} | {k: v for k, v in fields.items() if v}


def is_web_search(tool: Any) -> bool:
    """Codex always offers it, so it is left out where other hosted tools are refused."""
    return isinstance(tool, dict) and str(tool.get("type")).startswith("web_search")


def unsupported(param: str, what: str) -> Unsupported:
    return Unsupported(f"{param}: {what} needs an HTTP engine that serves the Responses API itself", param=param)


def _description(tool: Json) -> str:
    return str(tool.get("description") or "")


def _grammar(tool: Json) -> str:
    match tool.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            return f"The argument `{CUSTOM_ARGUMENT}` must match this {syntax} grammar:\n{definition}"
    return ""
