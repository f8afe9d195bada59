"""How each family of models writes tool calls. A reader raises ValueError on what is malformed."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from corral.prompts.parsers.base import ToolCall, load_json, make_call, random_id
from corral.prompts.parsers.grammar import CallGrammar

_JSON_PREFIXES = [f'{start}"{key}"' for start in ("{", "[{") for key in ("name", "type", "arguments", "parameters")]
_JSON_LITERALS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Syntax:
    """One way of delimiting tool calls in text."""

    opener: str
    read: Callable[[str], list[ToolCall]] = lambda text: []
    #: Without one, the calls end where their first bracket closes.
    closer: str | None = None
    #: For an opener that is common in plain text: the prefixes that a real call starts with, ignoring white space.
    prefixes: Callable[[Sequence[str]], list[str]] | None = None
    quotes: str = '"'
    #: In place of `read` and `quotes`, for a format that was derived from a template.
    grammar: CallGrammar | None = None


@dataclass(frozen=True)
class ToolFormat:
    #: Put in the prompt if the template has no tool support. NAME and ARGUMENTS are placeholders.
    example: str
    syntaxes: tuple[Syntax, ...]
    #: Other markers, which may be special tokens.
    inner_markers: tuple[str, ...] = ()
    #: Makes the id of a conversation's nth call, if the model's template requires a particular form.
    make_id: Callable[[ToolCall, int], str] | None = None

    @property
    def markers(self) -> list[str]:
        return [*self.inner_markers, *(mark for s in self.syntaxes for mark in (s.opener, s.closer) if mark)]

    def id_of(self, call: ToolCall, number: int) -> str:
        return self.make_id(call, number) if self.make_id else call.id


def read_json(text: str) -> list[ToolCall]:
    value = load_json(text)
    return [_call_in(entry) for entry in (value if isinstance(value, list) else [value])]


def _call_in(entry: Any) -> ToolCall:
    match entry:
        case {"type": "function", "function": dict(inner)}:
            return _call_in(inner)
        case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
            return make_call(name, {} if arguments is None else arguments)
        case {"name": name, **rest} if not rest:
            return make_call(name, {})
    raise ValueError("not a tool call")


def _read_mistral(text: str) -> list[ToolCall]:
    if text.lstrip().startswith(("[", "{")):
        return read_json(text)
    name, brace, rest = text.partition("{")
    if not brace:
        raise ValueError("no arguments")
    return [make_call(name.partition("[")[0], brace + rest)]


def _split_calls(text: str, begin: str, middle: str, end: str) -> list[tuple[str, str]]:
    """Each call's text before and after `middle`."""
    before, *calls = text.split(begin)
    if before.strip() or not all(middle in call for call in calls):
        raise ValueError("not a section of calls")
    if calls and calls[-1].rstrip().endswith(middle):
        raise ValueError("cut short before the arguments")
    halves = (call.rstrip().removesuffix(end).partition(middle) for call in calls)
    return [(left.strip(), right.strip()) for left, _, right in halves]


def _deepseek(words: str) -> str:
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


_DEEPSEEK = (_deepseek("tool call begin"), _deepseek("tool sep"), _deepseek("tool call end"))
_DEEPSEEK_SECTION = (_deepseek("tool calls begin"), _deepseek("tool calls end"))
_KIMI = ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>")
_KIMI_SECTION = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")


def _read_deepseek(text: str) -> list[ToolCall]:
    calls = []
    for name, arguments in _split_calls(text, *_DEEPSEEK):
        if name == "function" and not arguments.startswith("{"):  # before V3.1, the name and a code block follow
            name, _, block = arguments.partition("\n")
            arguments = block.strip().removeprefix("```json").removesuffix("```")
            load_json(arguments)  # raises if the arguments are missing
        calls.append(make_call(name, arguments))
    return calls


def _read_kimi(text: str) -> list[ToolCall]:
    return [
        make_call(re.sub(r"^functions\.|:\d+$", "", label), arguments)
        for label, arguments in _split_calls(text, *_KIMI)
    ]


def _read_python(text: str) -> list[ToolCall]:
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        return [_python_call(node) for node in (tree.elts if isinstance(tree, ast.List) else [tree])]
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(error) from None


def _python_call(node: ast.expr) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("not a call with named arguments")
    arguments = {keyword.arg: ast.literal_eval(_JsonLiterals().visit(keyword.value)) for keyword in node.keywords}
    return make_call(ast.unparse(node.func), arguments)


class _JsonLiterals(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_LITERALS[node.id]) if node.id in _JSON_LITERALS else node


def _bare_json(opener: str, closer: str | None = None) -> Syntax:
    return Syntax(opener, read_json, closer, prefixes=lambda tools: _JSON_PREFIXES)


def _section_example(section: tuple[str, str], markers: tuple[str, str, str], label: str) -> str:
    return f"{section[0]}{markers[0]}{label}{markers[1]}ARGUMENTS{markers[2]}{section[1]}"


_JSON_EXAMPLE = '{"name": "NAME", "arguments": ARGUMENTS}'

TOOL_FORMATS = {
    "qwen": ToolFormat(
        f"<tool_call>\n{_JSON_EXAMPLE}\n</tool_call>", (Syntax("<tool_call>", read_json, "</tool_call>"),)
    ),
    "llama": ToolFormat(
        '{"name": "NAME", "parameters": ARGUMENTS}', (Syntax("<|python_tag|>", read_json), _bare_json("{"))
    ),
    "mistral": ToolFormat(
        f"[TOOL_CALLS] [{_JSON_EXAMPLE}]",
        (Syntax("[TOOL_CALLS]", _read_mistral),),
        ("[ARGS]", "[CALL_ID]"),
        make_id=lambda call, number: random_id(9),
    ),
    "deepseek": ToolFormat(
        _section_example(_DEEPSEEK_SECTION, _DEEPSEEK, "NAME"),
        (Syntax(_DEEPSEEK_SECTION[0], _read_deepseek, _DEEPSEEK_SECTION[1]),),
        _DEEPSEEK,
    ),
    "kimik2": ToolFormat(
        _section_example(_KIMI_SECTION, _KIMI, "functions.NAME:0"),
        (Syntax(_KIMI_SECTION[0], _read_kimi, _KIMI_SECTION[1]),),
        _KIMI,
        make_id=lambda call, number: f"functions.{call.name}:{number}",
    ),
    "pythonic": ToolFormat(
        "[NAME(argument=value)]",
        (
            Syntax("<|python_start|>", _read_python, "<|python_end|>", quotes="\"'"),
            Syntax("[", _read_python, prefixes=lambda tools: [f"[{name}(" for name in tools], quotes="\"'"),
        ),
    ),
    "json": ToolFormat(_JSON_EXAMPLE, (_bare_json("```json", "```"), _bare_json("{"), _bare_json("["))),
}
