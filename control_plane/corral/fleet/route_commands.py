"""Setting and removing routes, by REST or by an apply."""

from collections.abc import Mapping

from corral.domain import harm, route_checks, sources
from corral.domain.routes import Route
from corral.domain.snapshot import Snapshot
from corral.domain.specs import API_SOURCE
from corral.store import events, routes, snapshots
from corral.store.database import Transaction


def put(tx: Transaction, known: Snapshot, name: str, route: Route, actor: str) -> list[str]:
    """Returns the warnings."""
    snapshot, change = snapshots.load(tx, known), harm.Change(routes={name: route})
    after = harm.changed(snapshot, change)
    models = route_checks.model_names(after)
    for problem in route_checks.problems(after, [name], models).values():
        raise problem
    warnings: list[str | None] = [harm.warning(snapshot, change)]
    if route != snapshot.routes.get(name):
        source = routes.sources(tx).get(name, API_SOURCE)
        store(tx, change.routes, sources.after_edit(source), actor)
        warnings.append(sources.edit_warning(name, source))
    return [*filter(None, warnings), *route_checks.unknown_targets(after, [name], models)]


def remove(tx: Transaction, known: Snapshot, name: str, actor: str) -> list[str]:
    """Returns the warnings."""
    snapshot, change = snapshots.load(tx, known), harm.Change(routes={name: None})
    snapshot.require_route(name)
    source, after = routes.sources(tx)[name], harm.changed(snapshot, change)
    store(tx, change.routes, source, actor)
    users = [user for user, route in after.routes.items() if name in route.fields()]
    warnings = filter(None, [harm.warning(snapshot, change), sources.edit_warning(name, source)])
    return [*warnings, *route_checks.unknown_targets(after, users, route_checks.model_names(after))]


def store(tx: Transaction, changes: Mapping[str, Route | None], source: str, actor: str) -> None:
    """None removes a route."""
    for name, route in changes.items():
        if route is None:
            routes.delete(tx, name)
            events.record(tx, "route.removed", f"The route {name} was removed", actor=actor)
        else:
            routes.put(tx, name, route, source)
            events.record(tx, "route.configured", f"The route {name} now leads to {route.in_words()}", actor=actor)
