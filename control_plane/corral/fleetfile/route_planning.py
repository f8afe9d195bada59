"""What applying a desired fleet would change in the routes."""

from collections.abc import Iterator, Mapping, Sequence

from corral.domain import route_checks
from corral.domain.errors import InvalidRequest
from corral.domain.routes import Route
from corral.domain.snapshot import Snapshot
from corral.domain.specs import WorkerSpec
from corral.fleetfile.diff import DeclarationChange, Diff, changed_fields
from corral.fleetfile.format import DesiredFleet
from corral.fleetfile.ownership import Options, setting_name
from corral.fleetfile.problems import Problem


class RoutePlanner:
    def __init__(self, desired: DesiredFleet, snapshot: Snapshot, diff: Diff, problems: list[Problem]) -> None:
        self._desired, self._snapshot, self._diff, self._problems = desired, snapshot, diff, problems

    def changes(self, sources: Mapping[str, str], options: Options) -> dict[str, Route | None]:
        """None removes a route."""
        changes: dict[str, Route | None] = {}
        for name, (route, locate) in self._desired.routes.items():
            stored = self._snapshot.routes.get(name)
            fields = changed_fields(stored or {}, route)
            try:
                if stored:
                    fields |= options.claim(f"the route {name}", sources[name], is_changed=bool(fields))
            except InvalidRequest as error:
                self._problems.append(Problem(locate(None), error.message))
            if fields:
                changes[name] = route
                self._diff.routes.append(DeclarationChange(name, "change" if stored else "add", fields))
        for name, source in sources.items():
            is_listed = name in self._desired.routes
            if not is_listed and options.prunes(setting_name("route", name), source, self._diff.unlisted_settings):
                changes[name] = None
                self._diff.routes.append(DeclarationChange(name, "remove", {}))
        return changes

    def check(self, after: Snapshot, added: Sequence[WorkerSpec]) -> None:
        """An export must be valid input, so a route that a model already hides is refused only if it changes."""
        listed, models = self._desired.routes, route_checks.model_names(after, added)
        changed = [name for name in listed if after.routes[name] != self._snapshot.routes.get(name)]
        for name, error in route_checks.problems(after, changed, models).items():
            self._problems.append(
                Problem(listed[name][1](None if error.param == "name" else error.param), error.problem)
            )
        unchanged = after.routes.keys() - changed
        self._problems += self._taken_names(unchanged - route_checks.model_names(self._snapshot).keys())
        removed = self._snapshot.routes.keys() - after.routes.keys()
        checked = [name for name, route in after.routes.items() if name in listed or removed & route.fields().keys()]
        deployed = {
            one: one for name, (spec, _) in self._desired.deployments.items() for one in (name, spec.model) if one
        }
        self._diff.route_warnings = route_checks.unknown_targets(after, checked, models | deployed)

    def _taken_names(self, routes: set[str]) -> Iterator[Problem]:
        named = [(place, name, settings.aliases) for name, (settings, place) in self._desired.models.items()]
        named += [(one.place, m.id, m.aliases) for one in self._desired.workers.values() for m in one.spec.models]
        for place, model, aliases in named:
            if model in routes:
                yield Problem(place, f"{model!r} already names a route")
            yield from (Problem(place, f"the alias {one!r} already names a route") for one in aliases if one in routes)
