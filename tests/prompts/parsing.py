"""Running a parser over pieces of text."""

import json
import sys

from corral.prompts.parsers.base import Parsed


def parsed(parser, pieces):
    out = Parsed()
    for piece in pieces:
        parser.push(piece, out)
    parser.finish(out)
    return out.reasoning, out.text, [(call.name, json.loads(call.arguments)) for call in out.calls]


def work(parser, text, *, each_string_once=False):
    """The characters in every string that a function is handed, or has at hand when it returns. No clock is read.

    `each_string_once` is for code that hands one long string around with a position in it.
    """
    total, seen = 0, {}

    def count(frame, event, argument):
        nonlocal total
        if event in ("call", "return"):
            strings = [value for value in frame.f_locals.values() if isinstance(value, str) and id(value) not in seen]
            total += 1 + sum(map(len, strings))
            if each_string_once:
                seen.update((id(value), value) for value in strings)

    sys.setprofile(count)
    try:
        for start in range(0, len(text), 3):
            parser.push(text[start : start + 3], Parsed())
        parser.finish(Parsed())
    finally:
        sys.setprofile(None)
    return total
