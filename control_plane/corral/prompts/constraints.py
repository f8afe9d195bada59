"""JSON schemas for constrained decoding."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from corral.domain.errors import InvalidRequest
from corral.prompts.cancelling import stop_if_cancelled

Schema = dict[str, Any]

MAX_GRAMMAR_CHARACTERS = 4_000_000
# Validating a schema takes about 0.3 ms per node, and more for deeply nested ones.
_MAX_SCHEMA_NODES = 20_000
_MAX_SCHEMA_DEPTH = 100
_LEVELS_PER_NODE = 8
# jsonschema takes quadratic time on a list such as `enum`, so only its first entries are validated.
_CHECKED_ENTRIES = 32
_LISTS_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "items", "prefixItems")
_DEPENDENCIES = ("dependencies", "dependentRequired")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "definitions", "$defs", "dependentSchemas", *_DEPENDENCIES)


def check_schemas(schemas: Sequence[Schema], param: str) -> None:
    """Validate all of one request's schemas. The size limits apply to their total."""
    nodes = 0

    def too_large(what: str) -> InvalidRequest:
        return InvalidRequest(f"The schema in {param} has more than {what}", code="invalid_json_schema", param=param)

    def shortened(value: Any, depth: int, key: str = "", parent_key: str = "") -> Any:
        nonlocal nodes
        holds_schemas = key in _LISTS_OF_SCHEMAS and parent_key not in _DEPENDENCIES
        # A scalar in a schema's position counts too, since reporting it as an error takes as long.
        if isinstance(value, dict | list | bool) or not key or parent_key in _MAPS_OF_SCHEMAS:
            nodes += 1 + depth // _LEVELS_PER_NODE
        if nodes > _MAX_SCHEMA_NODES:
            raise too_large(f"{_MAX_SCHEMA_NODES} objects and lists, counting deeply nested ones as several")
        if depth > _MAX_SCHEMA_DEPTH:
            raise InvalidRequest(f"The schema in {param} has more than {_MAX_SCHEMA_DEPTH} levels", code="invalid_json")
        if isinstance(value, dict):
            return {name: shortened(item, depth + 1, name, key) for name, item in value.items()}
        if isinstance(value, list):
            entries = value[: _MAX_SCHEMA_NODES + 1 if holds_schemas else _CHECKED_ENTRIES]
            return [shortened(item, depth + 1, "" if holds_schemas else "entry") for item in entries]
        return value

    checked = [shortened(schema, 0) for schema in schemas]
    if len(msgspec.json.encode(schemas)) > MAX_GRAMMAR_CHARACTERS:
        raise too_large(f"{MAX_GRAMMAR_CHARACTERS} bytes")
    for schema in checked:
        _check_schema(schema, param)


def _check_schema(schema: Schema, param: str) -> None:
    # Imported late: it is slow to load, and many fleets never use constrained decoding.
    from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, FormatChecker, SchemaError

    problems = []
    # Clients seldom say which draft they mean. Patterns are not checked: engines use other regex dialects.
    for draft in (Draft202012Validator, Draft7Validator, Draft4Validator):
        stop_if_cancelled()
        try:
            draft.check_schema(schema, format_checker=FormatChecker(()))
        except SchemaError as error:
            problems.append(f"{error.message[:200]}, at {error.json_path[:200]}")
        else:
            return
    raise InvalidRequest(f"{param} is not a JSON schema: {problems[0]}", code="invalid_json_schema", param=param)


def calls_schema(parameters: Mapping[str, Schema], *, parallel: bool, or_else: Schema | None = None) -> Schema:
    """A schema for a list of calls to the named tools, or alternatively for a response that matches `or_else`."""
    definitions: dict[str, Schema] = {}

    def nested(schema: Schema) -> Schema:
        # A `$ref` is relative to the root, so nesting a schema means rewriting its references.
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
