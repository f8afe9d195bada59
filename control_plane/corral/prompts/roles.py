"""Adapting the order of a conversation's roles to what its template accepts, with nothing left out."""

from itertools import takewhile

from corral.prompts.capabilities import RoleRules
from corral.prompts.content import joined
from corral.prompts.template import Message

_EMPTY_USER = {"role": "user", "content": ""}


def with_accepted_roles(messages: list[Message], rules: RoleRules) -> list[Message]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if not rules.late_system:
        rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    if not rules.several_systems:
        leading = merged(leading)
    ends_with_user = not rest or rest[-1]["role"] == "user"
    if leading and not (rules.system and (ends_with_user or rules.system_without_last_user)):
        instructions, leading = merged(leading)[0] | {"role": "user"}, []
        rest = [*merged([instructions, *rest[:1]]), *rest[1:]]
    has_user = any(message["role"] == "user" for message in rest)
    if (rest and rest[0]["role"] == "assistant" and not rules.assistant_first) or not (has_user or rules.no_user):
        rest = [_EMPTY_USER, *rest]
    return leading + (rest if rules.repeated_roles else merged(rest))


def with_alternation(messages: list[Message], rules: RoleRules) -> list[Message]:
    """Adds an empty turn between two of one role that cannot be joined, because calls stand between or in them."""
    if rules.repeated_roles:
        return messages
    result, last = list[Message](), "assistant"
    for message in messages:
        is_about_calls = message["role"] == "tool" or "tool_calls" in message
        if message["role"] != "system" and (rules.user_after_result or not is_about_calls):
            if message["role"] == last != "tool" and result and result[-1]["role"] != "system":
                # Templates refuse an empty answer, and find their last `user` turn by comparing turns.
                empty = {"role": "assistant", "content": " "} if last == "user" else _EMPTY_USER
                result.append(empty | {"position": len(result)})
            last = message["role"]
        result.append(message)
    return result


def merged(messages: list[Message]) -> list[Message]:
    """Consecutive messages of one role become one. Results stay apart, and nothing is added after a turn's calls."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] if len(run) == 1 else _as_one(run) for run in runs]


def _as_one(run: list[Message]) -> Message:
    fields = {name: value for message in run for name, value in message.items()}
    thoughts = [message["reasoning_content"] for message in run if isinstance(message.get("reasoning_content"), str)]
    content = joined(filter(None, (message["content"] for message in run)), "\n\n")
    return fields | {"content": content} | ({"reasoning_content": "\n\n".join(thoughts)} if thoughts else {})
