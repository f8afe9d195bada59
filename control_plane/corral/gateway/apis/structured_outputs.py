"""vLLM's `structured_outputs` field."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.engines.inference import Constraint
from corral.gateway.generation.request import Grammar, SchemaText, schema_constraint, unsupported
from corral.prompts.constraints import MAX_GRAMMAR_CHARACTERS, Schema

_PARAM = "structured_outputs"
# re.escape also escapes spaces and the like, which not every engine's dialect allows.
_METACHARACTER = re.compile(r"[\\.^$*+?()\[\]{}|]")
_CONTROL_ESCAPES = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: SchemaText | Schema | None = None
    json_object: bool | None = None
    regex: Grammar | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: Grammar | None = None
    structural_tag: Grammar | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None

    def constraint(self) -> Constraint:
        for option in ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"):
            if getattr(self, option) not in (None, False):
                raise unsupported(f"{_PARAM}.{option}", f"The option {option!r}")
        found = [] if self.json is None else [schema_constraint(self.json, _PARAM)]
        if self.json_object:
            found.append(schema_constraint({"type": "object"}, _PARAM))
        if self.regex:
            found.append(Constraint("regex", self.regex, _PARAM))
        if self.choice:
            found.append(Constraint("regex", _any_of(self.choice), _PARAM))
        if self.grammar:
            found.append(Constraint("ebnf", self.grammar, _PARAM))
        if self.structural_tag:
            found.append(Constraint("structural_tag", self.structural_tag, _PARAM))
        if len(found) != 1:
            kinds = "json, json_object, regex, choice, grammar or structural_tag"
            raise InvalidRequest(f"{_PARAM} must have exactly one of {kinds}", param=_PARAM)
        return found[0]


def _any_of(choices: list[str]) -> str:
    """As a regular expression, which every engine takes."""
    if sum(map(len, choices)) + len(choices) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"{_PARAM}.choice has more than {MAX_GRAMMAR_CHARACTERS} characters", param=_PARAM)
    literals = (_METACHARACTER.sub(r"\\\g<0>", choice).translate(_CONTROL_ESCAPES) for choice in choices)
    return f"({'|'.join(literals)})"
