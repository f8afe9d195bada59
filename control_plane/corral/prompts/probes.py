"""What a chat template writes for an assistant's turn, which shows how its model writes calls and thoughts."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from corral.domain.errors import InvalidRequest
from corral.prompts.conversation import Conversation, render
from corral.prompts.parsers.grammar import TAG, shared_length
from corral.prompts.template import ChatTemplate, Message

#: A tool's name and its arguments.
Call = tuple[str, dict[str, Any]]

ID_PATTERN = r"probeid\d\d"
_QUESTION, _TEXT, _RESULT, _THOUGHT = "probequestion", "probetext", "proberesult", "probethought"
_TYPES = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
_CALLS: list[Call] = [("probetool", {"probekey": "probevalue"})]
_MAX_WRAPPER = 100
_THINKING_ON = dict.fromkeys(("enable_thinking", "thinking"), True)


def parameters_of(calls: Sequence[Call]) -> dict[str, dict[str, Any]]:
    """The schemas of tools that take these calls."""

    def schema(value: Any) -> dict[str, Any]:
        inner = {"items": {"type": "string"}} if isinstance(value, list) else {}
        return {"type": _TYPES[type(value)], "description": "A value.", **inner}

    properties = {name: {key: schema(value) for key, value in arguments.items()} for name, arguments in calls}
    return {name: {"type": "object", "properties": one, "required": list(one)} for name, one in properties.items()}


def written_calls(template: ChatTemplate, calls: Sequence[Call]) -> str | None:
    """What a model would generate to make these calls. None if the template cannot write them."""
    tools, turn = _tools_for(calls), _turn_with(calls)
    results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in turn["tool_calls"]]
    written = _after_question(template, [turn], tools)
    if calls[0][0] not in written:  # some templates write only the calls that have results
        written = _after_question(template, [turn, *results], tools).partition(_RESULT)[0]
    if (name_at := written.find(calls[0][0])) < 0:
        return None
    before_text, _, after_text = _after_question(template, [_reply()], tools).partition(_TEXT)
    prompt = _after_question(template, [], tools)
    starts = sorted(_common_start(written[:name_at], other) for other in (prompt, before_text))
    # A call is recognized by what stands before its name, even if that stands before plain text too.
    written = written[starts[1] if written[starts[1] : name_at].strip() else starts[0] :]
    return written[: len(written) - _common_end(written, after_text)].strip()


def think_tags(template: ChatTemplate) -> tuple[str, str] | None:
    """The texts around a thought. Some templates write one only beside a call."""
    prompt, plain = _thinking(template, []), _thinking(template, [_reply()]).partition(_TEXT)[0]
    for turn in (_reply(), _turn_with(_CALLS)):
        before, found, after = _thinking(template, [turn | {"reasoning_content": _THOUGHT}]).partition(_THOUGHT)
        last_tag, closer = re.search(rf"(?:{TAG})\w*(?=\s*$)", before), re.match(rf"\s*({TAG})", after)
        if not (found and last_tag and closer):
            continue
        opener = (before.startswith(prompt) and before.removeprefix(prompt).strip()) or last_tag[0]
        # A thought that merely leads the text stands after the turn's own header, and has no closing tag.
        if closer[1] in plain or not plain.rstrip().endswith(opener):
            return opener, closer[1]
    return None


def text_wrappers(template: ChatTemplate, tags: tuple[str, str] | None) -> tuple[str, ...]:
    """What a model generates around its plain text, apart from its thought. Most generate nothing."""
    prompt, starts, ending = _thinking(template, []), [], ""
    for turn in (_reply(), _reply() | {"reasoning_content": _THOUGHT}):
        before, found, ending = _thinking(template, [turn]).partition(_TEXT)
        start = before[_common_start(before, prompt) :].rpartition(tags[1] if tags else _THOUGHT)[2].strip()
        if found and re.search(TAG, start) and len(start) <= _MAX_WRAPPER and not (tags and tags[0] == start):
            starts.append(start)
    if not starts:
        return ()
    ending = ending.strip()[:_MAX_WRAPPER]
    # After a thought, a new header may stand before calls as well as before text.
    header = starts[-1].removesuffix(starts[0]).strip()
    return tuple(dict.fromkeys(filter(None, (*starts, header if re.search(TAG, header) else "", ending))))


def _thinking(template: ChatTemplate, turns: list[Message]) -> str:
    return _after_question(template, turns, _tools_for(_CALLS), _THINKING_ON)


def _tools_for(calls: Sequence[Call]) -> list[dict[str, Any]]:
    return [
        {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
        for name, parameters in parameters_of(calls).items()
    ]


def _reply() -> Message:
    return {"role": "assistant", "content": _TEXT}


def _turn_with(calls: Sequence[Call]) -> Message:
    listed = [
        {"id": f"probeid{n:02}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def _after_question(
    template: ChatTemplate, turns: list[Message], tools: list[dict[str, Any]], variables: Mapping[str, Any] = {}
) -> str:
    """With no turns, it is the generation prompt. Empty if the template fails."""
    messages = [{"role": "user", "content": _QUESTION}, *turns]
    try:
        text = render(Conversation(messages, tools, dict(variables), add_generation_prompt=not turns), template, None)
    except InvalidRequest:
        return ""
    return text.rpartition(_QUESTION)[2]


def _units(text: str) -> list[str]:
    """Two texts are compared by these, so that they never part inside a tag or a word."""
    return re.findall(rf"{TAG}|\w+|.", text, re.DOTALL)


def _common_start(text: str, other: str) -> int:
    units = _units(text)
    return len("".join(units[: shared_length(units, _units(other))]))


def _common_end(text: str, other: str) -> int:
    units = _units(text)[::-1]
    return len("".join(units[: shared_length(units, _units(other)[::-1])]))
