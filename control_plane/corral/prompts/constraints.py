"""JSON schemas that an answer must follow."""

from collections.abc import Mapping
from typing import Any

from corral.domain.errors import InvalidRequest

Schema = dict[str, Any]


def check_schema(schema: Schema, param: str) -> Schema:
    # Imported late: it is slow to load, and many fleets never constrain an answer.
    from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, FormatChecker, SchemaError

    problems = []
    # Clients seldom say which draft they mean. Patterns go unchecked, since engines read them in other dialects.
    for draft in (Draft202012Validator, Draft7Validator, Draft4Validator):
        try:
            draft.check_schema(schema, format_checker=FormatChecker(()))
        except SchemaError as error:
            problems.append(f"{error.message[:200]}, at {error.json_path[:200]}")
        else:
            return schema
    raise InvalidRequest(f"{param} is not a JSON schema: {problems[0]}", code="invalid_json_schema", param=param)


def calls_schema(parameters: Mapping[str, Schema], *, parallel: bool, or_else: Schema | None = None) -> Schema:
    """A list of calls to the named tools, or else an answer that follows the other schema."""
    definitions: dict[str, Schema] = {}

    def nested(schema: Schema) -> Schema:
        # A schema's references start from its root, which moves.
        name = f"schema{len(definitions)}"
        moved = _with_references_under(schema, f"#/$defs/{name}")
        if moved == schema:
            return schema
        definitions[name] = moved
        return {"$ref": f"#/$defs/{name}"}

    calls = [
        {
            "type": "object",
            "properties": {"name": {"type": "string", "enum": [name]}, "parameters": nested(schema)},
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for name, schema in parameters.items()
    ]
    whole: Schema = {"type": "array", "minItems": 1, "items": {"anyOf": calls}} | ({} if parallel else {"maxItems": 1})
    if or_else is not None:
        whole = {"anyOf": [whole, nested(or_else)]}
    return whole | {"$defs": definitions} if definitions else whole


def _with_references_under(value: Any, root: str) -> Any:
    if isinstance(value, list):
        return [_with_references_under(item, root) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _with_references_under(item, root) for key, item in value.items()}
    if isinstance(reference := value.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = root + reference[1:]
    return moved
