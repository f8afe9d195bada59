"""Deployments, their replicas and their revisions as text."""

from textwrap import indent
from typing import Any

from corral.app.commands.listing import Item, Listing
from corral.app.commands.output import follow_hint, local_time, printable, table
from corral.domain.words import gist

_PHASES = {"surge": "starting its canary", "canary": "watching its canary", "replace": "replacing replicas"}
_MAX_NOTE = 240


def _row(deployment: Item) -> tuple[Any, ...]:
    rollout, roles = deployment["rollout"], deployment["roles"].items()
    ready = (f"{one['ready']}/{one['wanted']}" + ("" if role == "regular" else f" {role}") for role, one in roles)
    note = ": ".join(filter(None, [rollout and _describe_phase(rollout), deployment["reason"]]))
    engine, models = deployment["spec"].get("engine", "command"), ", ".join(deployment["models"])
    return (
        deployment["name"],
        deployment["status"],
        ", ".join(ready),
        deployment["revision"],
        engine,
        models,
        _cut(note),
    )


_HEADINGS = ("NAME", "STATUS", "READY", "REVISION", "ENGINE", "MODELS", "NOTE")
DEPLOYMENTS = Listing("/deployments", "deployments", _HEADINGS, _row, key="name")


def describe(deployment: Item) -> str:
    parts = [table([_HEADINGS[:-1], _row(deployment)[:-1]])]
    if deployment["reason"]:
        parts.append(_paragraph("Reason", deployment["reason"]))
    if rollout := deployment["rollout"]:
        parts.append(_describe_rollout(deployment, rollout))
    roles = [(role, one["ready"], one["wanted"], _range(one)) for role, one in deployment["roles"].items()]
    parts.append(table([("ROLE", "READY", "WANTED", "AUTOSCALING"), *roles]))
    if replicas := [*deployment["replicas"], *deployment["ended_replicas"]]:
        headings = ("REPLICA", "STATUS", "ROLE", "REVISION", "URL", "PID", "GPUS", "STARTED", "NOTE")
        parts.append(table([headings, *map(_replica_row, replicas)]))
    revisions = map(_revision_row, deployment["revisions"])
    return "\n\n".join([*parts, table([("REVISION", "OUTCOME", "CREATED", "BY", "CAUSE", "NOTE"), *revisions])])


def _describe_phase(rollout: Item) -> str:
    phase: str = rollout["phase"]
    return _PHASES.get(phase, phase) if rollout["from_revision"] else "starting replicas"


def _describe_rollout(deployment: Item, rollout: Item) -> str:
    origin = f" from {rollout['from_revision']}" if rollout["from_revision"] else ""
    # Until the canary is promoted, the wanted number is the old revision's.
    goal = f" of {deployment['wanted']}" if rollout["phase"] == "replace" else ""
    counts = f"{rollout['new_ready']}{goal} new replica(s) ready, {rollout['old']} old left"
    heading = f"revision {deployment['revision']}{origin}, {_describe_phase(rollout)}; {counts}"
    return _paragraph(
        "Rollout", "\n".join(filter(None, [heading, rollout["waiting_for"], follow_hint(rollout["job_id"])]))
    )


def _range(role: Item) -> str | None:
    return None if role["max"] is None else f"{role['min']} to {role['max']}"


def _replica_row(replica: Item) -> tuple[Any, ...]:
    fields = (replica[name] for name in ("name", "status", "role", "revision", "url", "pid"))
    return *fields, ",".join(replica["gpus"]), local_time(replica["created_at"]), _cut(replica["reason"])


def _revision_row(one: Item) -> tuple[Any, ...]:
    return one["number"], one["outcome"], local_time(one["at"]), one["actor"], one["cause"], _cut(one["error"])


def _paragraph(label: str, text: str) -> str:
    return f"{label}: {indent(printable(text), '  ').lstrip()}"


def _cut(reason: str | None) -> str:
    note = gist(printable(reason or ""))
    return note if len(note) <= _MAX_NOTE else f"{note[:_MAX_NOTE]}…"
