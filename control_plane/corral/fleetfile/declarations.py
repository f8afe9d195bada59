"""Reading a fleet file's checks, workflows and notifications."""

from copy import copy
from functools import partial
from typing import Any

from msgspec.structs import replace

from corral.domain.checks import MAX_CHECKS, Check
from corral.domain.declarations import (
    MAX_NOTIFICATIONS,
    MAX_STEPS,
    DeclaredStep,
    DeclaredWorkflow,
    Notification,
    Pause,
    check_slug,
)
from corral.domain.decoding import InvalidValue
from corral.fleetfile.fields import FieldReader, locate
from corral.fleetfile.format import Locate, Receivers
from corral.fleetfile.problems import Place
from corral.fleetfile.tree import Fields


def read_checks(reader: FieldReader, model: Fields, place: Place) -> Fields:
    """The model's fields, without the checks whose problems have been recorded."""
    if model.get("checks") is None:
        return model
    checks = reader.items(model["checks"], locate(place, model, "checks"), "a list of checks", MAX_CHECKS)
    valid = copy(model)
    valid["checks"] = [fields for fields, check_place in checks if reader.convert_whole(fields, Check, check_place)]
    return model if valid == model else valid


def read_workflow(reader: FieldReader, name: str, fields: Any, place: Place) -> tuple[DeclaredWorkflow, Locate] | None:
    try:
        check_slug(name)
    except InvalidValue as error:
        reader.record(place, error.problem)
    if not reader.expect(Fields, fields, place, "steps"):
        return None
    rest, steps = copy(fields), {}
    for section in ("steps", "on_failure"):
        if section in rest:
            entries = reader.items(rest.pop(section), locate(place, fields, section), "a list of steps", MAX_STEPS)
            steps[section] = tuple(_read_step(reader, *entry) for entry in entries)
    workflow = replace(reader.convert_valid(rest, DeclaredWorkflow, {}, place), **steps)
    return workflow, partial(locate, place, fields)


def read_notifications(reader: FieldReader, value: Any, place: Place, found: Receivers) -> Receivers:
    """Adds them to those `found` in earlier documents."""
    for fields, entry_place in reader.items(value, place, "a list of receivers", MAX_NOTIFICATIONS):
        if (notification := reader.convert_whole(fields, Notification, entry_place)) is None:
            continue
        if notification.name in found:
            reader.record(locate(entry_place, fields, "name"), f"there is already one named {notification.name!r}")
        elif notification.id in found:  # the same receiver, with other events
            repeats = sum(name.startswith(notification.id) for name in found)
            notification = replace(notification, name=f"{notification.id}-{repeats + 1}")
        found[notification.id] = notification, partial(locate, entry_place, fields)
    return found


def _read_step(reader: FieldReader, fields: Any, place: Place) -> DeclaredStep:
    """A bad step gets a stand-in of its name, so that the steps which refer to it can still be checked."""
    name = fields.get("name") if isinstance(fields, Fields) else None
    stand_in = DeclaredStep(
        name
        if isinstance(name, str) and name.isprintable() and 0 < len(name) <= 64
        else f"line {place.line} {place.field[-20:]}",
        wait=Pause(0),
    )
    return reader.convert_whole(fields, DeclaredStep, place) or stand_in
