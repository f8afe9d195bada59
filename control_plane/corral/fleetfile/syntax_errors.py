"""Finding the line of a YAML mistake. The parser names the place where it gave up, which is often further down."""

import re
from typing import Any

import yaml

from corral.fleetfile.problems import InvalidFleet, fatal

_NEITHER_KEY_NOR_ITEM = "expected `key: value` or `- item`, with the space"
_HINTS = {
    r"^ *\t": "indent with spaces, not tabs",
    r"[\[,:] *\w+://[^\s\"']*\{": "if a URL with braces stands inside [] or {}, put quotes around it",
}


def explain(error: yaml.MarkedYAMLError, last_event: Any, text: str, file: str) -> InvalidFleet:
    lines = [*text.splitlines(), "", ""]  # a mark may be past the end
    index, cause = _locate(error, last_event, lines)
    hints = "".join(f"; {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, lines[index]))
    return fatal(index + 1, f"not valid YAML or JSON: {cause or error.problem}{hints}", file)


def _locate(error: yaml.MarkedYAMLError, last: Any, lines: list[str]) -> tuple[int, str | None]:
    """The line's index, and the cause if the parser's own words would not fit that line."""
    noticed, begun = error.problem_mark.line if error.problem_mark else 0, error.context_mark
    if re.match(r" *\t", lines[noticed]):
        return noticed, None
    is_spanning = hasattr(last, "style") and last.start_mark.line < last.end_mark.line == noticed  # a scalar
    if is_spanning and last.style in ("'", '"'):
        return last.start_mark.line, "a quote is not closed"
    # The parser has no codes, only these names for what it was reading.
    context = error.context or ""
    if begun and begun.line < noticed:
        if context.endswith("simple key"):
            return begun.line, _NEITHER_KEY_NOR_ITEM
        if context.endswith("quoted scalar") and "unexpected" in (error.problem or ""):
            return begun.line, "a quote is not closed"
    if " flow " in context and last is not None and last.start_mark.line < noticed:
        return last.start_mark.line, "a comma or a bracket is missing or misplaced at the end of this line"
    if " flow " in context and begun and begun.line < noticed:
        return noticed, f"{error.problem}, for the bracket that opens on line {begun.line + 1}"
    if is_spanning and not last.style and not lines[last.start_mark.line][: last.start_mark.column].strip():
        return last.start_mark.line, _NEITHER_KEY_NOR_ITEM
    if " block " in context or error.problem == "mapping values are not allowed in this context":
        return noticed, f"{error.problem}; check this line's indentation, and quote a value that has `: ` in it"
    return noticed, None
