"""What is wrong with a route: loops, hidden names and unknown targets. REST and fleet files both ask here."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice

from corral.domain.decoding import InvalidValue
from corral.domain.routes import MAX_ROUTE_DEPTH, MAX_ROUTES
from corral.domain.snapshot import Snapshot
from corral.domain.specs import WorkerSpec

# Each suggestion compares a name with all the others.
_MAX_WARNINGS = 20

#: By route, the routes that it leads to, each with the field that names it.
_Links = Mapping[str, Mapping[str, str]]


def model_names(snapshot: Snapshot, added: Iterable[WorkerSpec] = ()) -> dict[str, str]:
    """The model that each name or alias stands for, with those that workers yet to be added declare."""
    declared = {name: model.id for spec in added for model in spec.models for name in (model.id, *model.aliases)}
    return declared | {name: name for name in snapshot.models} | snapshot.aliases


def problems(after: Snapshot, changed: Collection[str], models: Mapping[str, str]) -> dict[str, InvalidValue]:
    """The first problem of each changed route, in the fleet as it would be. `models` is from `model_names`."""
    if len(after.routes) > MAX_ROUTES:
        return {name: InvalidValue("name", f"a fleet may have at most {MAX_ROUTES} routes") for name in [*changed][-1:]}
    links = _links(after, models)
    found = {}
    for name in changed:
        if name != name.strip():
            found[name] = InvalidValue("name", "it cannot begin or end with a space")
        elif (model := models.get(name)) is not None:
            what = f"the model {name}" if model == name else f"an alias of the model {model}"
            found[name] = InvalidValue("name", f"the route would hide {what}. Give one of them another name")
        elif loop := _loop(links, name):
            found[name] = InvalidValue(links[name][loop[1]], f"the route loops: {' -> '.join(loop)}")
    # Any route that leads into a loop would also count as too deep.
    return found or dict(_too_deep(links, changed))


def refuse_taken_aliases(aliases: Iterable[str], routes: Collection[str], field: str) -> None:
    for alias in aliases:
        if alias in routes:
            raise InvalidValue(field, f"the alias {alias!r} already names a route")


def unknown_targets(after: Snapshot, names: Iterable[str], models: Mapping[str, str]) -> list[str]:
    """Only warnings, since a model may be yet to come."""
    known = {*models, *after.routes}
    unknown = ((name, target) for name in names for target in after.routes[name].fields() if target not in known)
    warnings = []
    for name, target in islice(unknown, _MAX_WARNINGS):
        nearest = difflib.get_close_matches(target, sorted(known - {name}), n=1)
        advice = f". Did you mean {nearest[0]!r}?" if nearest else ""
        warnings.append(f"The route {name} leads to {target!r}, which no worker serves yet{advice}")
    return warnings


def _links(snapshot: Snapshot, models: Mapping[str, str]) -> _Links:
    links: dict[str, dict[str, str]] = {name: {} for name in snapshot.routes}
    for name, route in snapshot.routes.items():
        for target, field in route.fields().items():
            if (resolved := target if target in links else models.get(target, target)) in links:
                links[name].setdefault(resolved, field)
    return links


def _loop(links: _Links, start: str) -> list[str] | None:
    """The shortest way from a route back to itself."""
    paths, seen = [[start]], set()
    for path in paths:
        for name in links[path[-1]]:
            if name == start:
                return [*path, start]
            if name not in seen:
                seen.add(name)
                paths.append([*path, name])
    return None


def _too_deep(links: _Links, changed: Iterable[str]) -> Iterator[tuple[str, InvalidValue]]:
    users: dict[str, list[str]] = defaultdict(list)
    for name, targets in links.items():
        for target in targets:
            users[target].append(name)
    for name in changed:
        below = _longest_chain(links, name)
        chain = [*reversed(_longest_chain(users, name)), *below[1:]]
        if len(chain) > MAX_ROUTE_DEPTH:
            problem = f"routes may be nested {MAX_ROUTE_DEPTH} deep, and these go deeper: {' -> '.join(chain)}"
            yield name, InvalidValue(links[name][below[1]] if below[1:] else "name", problem)


def _longest_chain(links: Mapping[str, Iterable[str]], start: str) -> list[str]:
    """It is followed only until it is too long."""
    chains = {start: [start]}
    for _ in range(MAX_ROUTE_DEPTH):
        if not (longer := {name: [*chain, name] for last, chain in chains.items() for name in links[last]}):
            break
        chains = longer
    return next(iter(chains.values()))
