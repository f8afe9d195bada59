"""A fleet's difference in words, for a terminal and for a pull request."""

import json
import re
from collections.abc import Iterator
from typing import Any

from corral.app.commands.output import one_line

Diff = dict[str, Any]

_SIGNS = {"add": "+", "change": "~", "remove": "-"}
# GitHub refuses a comment of more than 65,536 characters.
_MAX_MARKDOWN = 60_000
_MAX_ADOPTABLE = 10
_DECLARED = ("deployment", "route", "workflow", "notification")
_UNLISTED = "? {} is no longer listed; --prune would remove it"


def describe_diff(diff: Diff) -> str:
    warning = [f"Warning: {one}" for one in _warnings(diff)]
    return "\n".join(map(one_line, [*_changes(diff), summarize_diff(diff), *_notes(diff), *warning]))


def as_markdown(diff: Diff, owner: str | None) -> str:
    """All text from the file and the engines is in a code block."""
    warning = [f"! Warning: {one}" for one in _warnings(diff)]
    body = "\n".join(map(one_line, [*warning, *_changes(diff), *_notes(diff)]))
    if len(body) > _MAX_MARKDOWN:
        body = body[:_MAX_MARKDOWN].rpartition("\n")[0] + "\n… and more. `corral plan` shows it all"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    parts = [f"### Corral plan for `{owner}`" if owner else "### Corral plan", summarize_diff(diff)]
    parts += ["**This can leave a model, an alias or a route unserved.**"] if diff["warning"] else []
    return "\n\n".join([*parts, f"{fence}diff\n{body}\n{fence}"] if body else parts)


def summarize_diff(diff: Diff) -> str:
    added, changed, removed, models = (len(diff[name]) for name in ("added", "changed", "removed", "models"))
    others = {"Models": models, **{f"{noun.title()}s": len(diff.get(f"{noun}s", ())) for noun in _DECLARED}}
    if added or changed or removed or any(others.values()):
        summary = f"Workers: {added} to add, {changed} to change, {removed} to remove, {diff['unchanged']} unchanged."
        summary += "".join(f" {name}: {count} to change." for name, count in others.items() if count)
    else:
        summary = f"No changes; {diff['unchanged']} worker(s) already match."
    unlisted = len(diff["unlisted"]) + len(diff.get("unlisted_settings", ()))
    rest = {"no longer listed": unlisted, "not ready": len(diff.get("unready", ()))}
    return summary + "".join(f" {count} {what}." for what, count in rest.items() if count)


def _warnings(diff: Diff) -> list[str]:
    return [*filter(None, [diff["warning"]]), *diff.get("route_warnings", ()), *diff.get("deployment_warnings", ())]


def _changes(diff: Diff) -> Iterator[str]:
    for worker in diff["added"]:
        given = ", ".join(f"{name}: {_shown(change['new'])}" for name, change in worker["fields"].items())
        yield f"+ {worker['url']}" + (f"  ({given})" if given else "")
    changed = [(worker["url"], worker) for worker in diff["changed"]]
    for name, item in changed + [(f"model {model['id']}", model) for model in diff["models"]]:
        yield f"~ {name}"
        yield from (f"    {f}: {_shown(c['old'])} -> {_shown(c['new'])}" for f, c in item["fields"].items())
    for noun in _DECLARED:
        for item in diff.get(f"{noun}s", ()):  # older servers do not send these
            yield f"{_SIGNS[item['action']]} {noun} {item['id']}"
            for name, change in item["fields"].items():
                old = "" if item["action"] == "add" else f"{_shown(change['old'])} -> "
                yield f"    {name}: {old}{_shown(change['new'])}"
    yield from (f"- {worker['url']}" for worker in diff["removed"])
    yield from (_UNLISTED.format(worker["url"]) for worker in diff["unlisted"])


def _notes(diff: Diff) -> Iterator[str]:
    yield from map(_UNLISTED.format, diff.get("unlisted_settings", ()))
    for worker in diff.get("strays", ()):
        yield f"? {worker['url']} is a stray: it came from no file, and this one does not list it"
    if adoptable := [worker["url"] for worker in diff.get("adoptable", ())]:
        more = f" and {len(adoptable) - _MAX_ADOPTABLE} more" if adoptable[_MAX_ADOPTABLE:] else ""
        yield f"? Listed, but from another source until --adopt: {', '.join(adoptable[:_MAX_ADOPTABLE])}{more}"
    for worker in diff.get("unready", ()):
        retried = ", and is probed again" if worker["is_retried"] else ""
        yield f"! {worker['url']} is {worker['status']}{retried}" + (
            f": {worker['reason']}" if worker["reason"] else ""
        )


def _shown(value: Any) -> str:
    return "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)
