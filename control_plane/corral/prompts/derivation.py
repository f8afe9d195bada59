"""Deriving a tool call format from a chat template, by having it write calls whose parts are known."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from corral.prompts.capabilities import detect_capabilities
from corral.prompts.parsers.base import Parsed, Parser
from corral.prompts.parsers.grammar import TAG, VARIABLE, CallGrammar, Pieces, shared_length, split
from corral.prompts.parsers.tool_formats import Syntax, ToolFormat
from corral.prompts.parsers.values import Schema
from corral.prompts.probes import ID_PATTERN, Call, parameters_of, written_calls
from corral.prompts.template import ChatTemplate

_NAME, _OTHER_NAME, _KEY, _OTHER_KEY = "probetoola", "probetoolb", "probekeya", "probekeyb"
_TEXTS, _NUMBERS = ("probevaluea", "probevalueb"), (731_597, 842_608)
_AWKWARD = "probe \"a\"\n'b' \\c"
#: A format must read these back as they were given.
_PROOFS: list[list[Call]] = [
    [("open_port", {"days": 3, "host": "a b", "port": "0042"})],
    [("list_ports", {})],
    [("open_port", {"host": "a"}), ("list_ports", {"days": 3})],
]


def reads_own_calls(template: ChatTemplate, new_parser: Callable[[Mapping[str, Schema]], Parser]) -> bool:
    """Whether a parser for the tools reads back the calls that the template writes."""
    for calls in _PROOFS if detect_capabilities(template).parallel_calls else _PROOFS[:-1]:
        parser, parsed = new_parser(parameters_of(calls)), Parsed()
        parser.push(written_calls(template, calls) or "", parsed)
        parser.finish(parsed)
        if [(call.name, json.loads(call.arguments)) for call in parsed.calls] != calls:
            return False
    return True


def derive_format(template: ChatTemplate, special_tokens: Sequence[str]) -> ToolFormat | None:
    """None if the template's calls do not have the shape of a `CallGrammar`."""
    try:
        grammar = _derive_grammar(template)
    except ValueError:
        return None
    if not grammar.opening or grammar.opening[0] == VARIABLE:
        return None
    example = written_calls(template, [("NAME", {"KEY": "VALUE"})]) or ""
    written = "".join(written_calls(template, calls) or "" for calls in _PROOFS)
    grammars = [grammar]
    # Models sometimes leave out the outer of two opening tags.
    if len(grammar.opening[0]) > 1 and grammar.opening[1:2] == ("<",):
        grammars.append(replace(grammar, opening=grammar.opening[1:]))
    # Some templates start each further call with a header of its own.
    further = grammar.next_call or ()
    if further[1:][-len(grammar.opening) :] == grammar.opening and len(further[0]) > 1:
        grammars.append(replace(grammar, opening=further))
    markers = tuple(token for token in special_tokens if token in written)
    main, *others = (_syntax(one, written) for one in grammars)
    # An opener that is part of the main one would always be found first.
    return ToolFormat(example, (main, *(one for one in others if one.opener not in main.opener)), markers)


def _syntax(grammar: CallGrammar, written: str) -> Syntax:
    opening = grammar.opening
    fixed = "".join(opening).partition(VARIABLE)[0]
    opener = opening[0]
    if opener not in ("{", "[") and not re.fullmatch(TAG, opener):
        # A word or a lone `<` is common in plain text, so take as much as is written without white space.
        opener = max((start for start in accumulate(opening) if start in written), key=len)

    def prefixes(tools: Sequence[str]) -> list[str]:
        starts = [fixed] if VARIABLE in opening else [fixed + "".join(name.split()) for name in tools]
        return [start if opener in ("{", "[") else start.removeprefix(opener) for start in starts]

    last = next((piece for piece in reversed((*grammar.call_end, *grammar.closing)) if piece != VARIABLE), None)
    return Syntax(opener, closer=last, prefixes=prefixes, grammar=grammar)


def _derive_grammar(template: ChatTemplate) -> CallGrammar:
    """Raises ValueError if a probe's parts are not found in order."""

    def around(calls: list[Call], *parts: object) -> list[str]:
        rest, found = written_calls(template, calls) or "", []
        for part in map(str, parts):
            found.append(rest[: rest.index(part)])
            rest = rest[len(found[-1]) + len(part) :]
        return [*found, rest]

    def around_pairs(first: object, second: object) -> list[str]:
        return around([(_NAME, {_KEY: first, _OTHER_KEY: second})], _NAME, _KEY, first, _OTHER_KEY, second)

    texts, numbers = around_pairs(*_TEXTS), around_pairs(*_NUMBERS)
    quotes = _quotes(texts, numbers)
    opening, first_key, key_end, between_pairs, _, ending = (
        _merged(_pieces(of_numbers if quotes[0] else of_texts), _pieces(of_numbers))
        for of_texts, of_numbers in zip(texts, numbers, strict=True)
    )
    value_end = ending[: shared_length(ending, between_pairs)]
    if value_end == ending:
        value_end = value_end[:-1]
    call_end, next_call = ending[len(value_end) :], None
    no_arguments, closing = _pieces(around([(_NAME, {})], _NAME)[1]), call_end[:0]
    if detect_capabilities(template).parallel_calls:
        calls: list[Call] = [(_NAME, {_KEY: _NUMBERS[0]}), (_OTHER_NAME, {_KEY: _NUMBERS[1]})]
        between_calls = _pieces(around(calls, _NUMBERS[0], _OTHER_NAME)[1])[len(value_end) :]
        shared = shared_length(call_end, between_calls)
        call_end, closing, next_call = call_end[:shared], call_end[shared:], between_calls[shared:]
        no_arguments = no_arguments[: len(no_arguments) - len(closing)]
    return CallGrammar(
        opening=opening,
        first_key=first_key,
        key_end=key_end,
        value_end=value_end,
        next_key=between_pairs[len(value_end) :],
        call_end=call_end,
        no_arguments=no_arguments,
        next_call=next_call,
        closing=closing,
        quotes=quotes,
        escapes=_AWKWARD not in (written_calls(template, [(_NAME, {_KEY: _AWKWARD})]) or ""),
        padding=(texts[2][len(texts[2].rstrip()) :], texts[3][: len(texts[3]) - len(texts[3].lstrip())]),
        string_marks=tuple(piece for piece in _pieces(texts[2]) if piece not in _pieces(numbers[2]) and not quotes[0]),
    )


def _quotes(texts: list[str], numbers: list[str]) -> tuple[str, str]:
    """What the template writes around a string, and not around a number."""
    if texts[2].startswith(numbers[2]) and texts[3].endswith(numbers[3]):
        opener, closer = texts[2].removeprefix(numbers[2]), texts[3][: len(texts[3]) - len(numbers[3])]
        if opener and closer:
            return opener, closer
    return "", ""


def _pieces(text: str) -> Pieces:
    text = re.sub(rf"{ID_PATTERN}|{_NAME}|{_OTHER_NAME}|{_KEY}|{_OTHER_KEY}", VARIABLE, text)
    return tuple(VARIABLE if piece.isdecimal() else piece for piece in split(text))


def _merged(one: Pieces, other: Pieces) -> Pieces:
    """Where they differ, the template has written a value's type."""
    if len(one) != len(other):
        raise ValueError("strings and numbers are written in different shapes")
    return tuple(a if a == b else VARIABLE for a, b in zip(one, other, strict=True))
