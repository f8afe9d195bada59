"""Reading a fleet file's deployments."""

from copy import copy
from functools import partial
from typing import Any

from corral.domain.declarations import check_slug
from corral.domain.decoding import InvalidValue
from corral.domain.deployment_specs import DeploymentSpec
from corral.fleetfile.fields import FieldReader, locate
from corral.fleetfile.format import Locate
from corral.fleetfile.problems import Place
from corral.fleetfile.tree import Fields, Items, with_yaml_types

_NO_SHELL = 'expected a list, since no shell splits it. Write each argument as an item, as in [--port, "{port}"]'


def read_deployment(reader: FieldReader, name: str, fields: Any, place: Place) -> tuple[DeploymentSpec, Locate] | None:
    try:
        check_slug(name)
    except InvalidValue as error:
        reader.record(place, error.problem)
    if not reader.expect(Fields, fields, place, "engine and model, or command"):
        return None
    problems, given = len(reader.problems), _with_arguments(reader, fields, place)
    if isinstance(roles := given.get("roles"), Fields):
        given["roles"] = copy(roles)
        for role, one in roles.items():
            if isinstance(one, str):
                reader.record(locate(place, fields, f"roles.{role}"), "expected its fields, as in {replicas: 2}")
            # A role with nothing after its colon has one replica.
            own = (
                _with_arguments(reader, one, locate(place, fields, f"roles.{role}")) if isinstance(one, Fields) else one
            )
            given["roles"][role] = {} if own is None else own
    if isinstance(kubernetes := given.get("kubernetes"), Fields) and "pod" in kubernetes:
        given["kubernetes"] = copy(kubernetes)
        given["kubernetes"]["pod"] = with_yaml_types(kubernetes["pod"])
    spec = reader.convert_whole(given, DeploymentSpec, place) if len(reader.problems) == problems else None
    return (spec, partial(locate, place, fields)) if spec else None


def _with_arguments(reader: FieldReader, fields: Fields, place: Place) -> Fields:
    given = copy(fields)
    for key in ("command", "args"):
        if isinstance(words := fields.get(key), str):
            reader.record(locate(place, fields, key), _NO_SHELL)
        elif words is None:
            given.pop(key, None)
        elif isinstance(words, Items):
            given[key] = copy(words)
            given[key][:] = map(_argument, words)
    return given


def _argument(item: Any) -> Any:
    """To YAML, {port} without quotes is a mapping."""
    is_placeholder = isinstance(item, Fields) and list(item.values()) == [None]
    return f"{{{next(iter(item))}}}" if is_placeholder else item
