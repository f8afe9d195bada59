"""Parsing a fleet file, or flags, into a desired fleet. Parsing continues after a problem, to report them all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import asdict

from corral.domain.address import parse_address
from corral.domain.decoding import InvalidValue, convert, suggestion
from corral.domain.errors import InvalidRequest
from corral.domain.specs import DEFAULT_POOL, ModelSettings, Name, Role, WorkerSpec
from corral.fleetfile import tree, url_sets
from corral.fleetfile.format import EXTENSION_PREFIX, ROLE_SETS, DesiredFleet, DesiredWorker, WorkerEntry
from corral.fleetfile.problems import InvalidFleet, Place, Problem, fatal
from corral.fleetfile.tree import Fields, Items

T = TypeVar("T")

MAX_WORKERS = 20_000
_MAX_PROBLEMS = 1000
_ENTRY_ADVICE = {
    "api_key": "keys do not belong in the file; name an environment variable in api_key_env",
    "worker_type": f"the role comes from the set that the worker is in: {', '.join(ROLE_SETS)}",
}


def read_file(data: bytes) -> DesiredFleet:
    reader = _Reader()
    root = tree.read(data, reader.fleet.problems)
    if root is None:
        raise fatal(None, "The fleet file is empty")
    for section, value, place in reader.fields(root, Place(1)):
        if section == "pools":
            for name, pool, pool_place in reader.fields(value, place):
                reader.pool(name, pool, pool_place)
        elif section == "models":
            for name, settings, model_place in reader.fields(value, place):
                reader.model(name, settings, model_place)
        elif section != "$schema" and not section.startswith(EXTENSION_PREFIX):
            reader.unknown_key(section, place, ("pools", "models"))
    return reader.fleet


def read_flags(words_by_flag: Mapping[str, tuple[Role, Sequence[str]]]) -> DesiredFleet:
    """Each flag has URL sets, any of which may be followed by a bootstrap port or `none`."""
    reader = _Reader()
    for flag, (role, words) in words_by_flag.items():
        entries: list[Fields] = []
        for word in words:
            if entries and "bootstrap_port" not in entries[-1] and (word.isdecimal() or word.lower() == "none"):
                entries[-1]["bootstrap_port"] = word if word.isdecimal() else None
            else:
                entries.append(_url_only(word))
        for entry in entries:
            reader.entry(entry, DEFAULT_POOL, role, Place(None, flag))
    return reader.fleet


def _url_only(url: str) -> Fields:
    fields = Fields()
    fields["url"] = url
    return fields


def _locate(place: Place, fields: Fields, path: str | None) -> Place:
    """Locate a field path such as `health.timeout_secs`, at the line of its deepest key that is in the file."""
    if not path or not fields.lines:
        return place
    line = place.line
    node: Any = fields
    for key in path.split("."):
        if isinstance(node, Fields):
            name = key.partition("[")[0]
            line, node = node.lines.get(name, line), node.get(name)
    return Place(line, f"{place.field}.{path}")


class _Reader:
    def __init__(self) -> None:
        self.fleet = DesiredFleet()
        self._urls_seen = 0

    def fields(self, value: Any, place: Place) -> Iterator[tuple[str, Any, Place]]:
        if not self._expect(Fields, value, place, "keys and values"):
            return
        for key, item in value.items():
            yield key, item, Place(value.lines[key], f"{place.field}.{key}".lstrip("."))

    def unknown_key(self, key: str, place: Place, valid: Collection[str]) -> None:
        self._record(place, f"unknown key. {suggestion(key, valid)}")

    def pool(self, name: str, pool: Any, place: Place) -> None:
        self._check_name(name, place)
        for key, entries, set_place in self.fields(pool, place):
            role = ROLE_SETS.get(key.lower())
            if role is None:
                self.unknown_key(key, set_place, ROLE_SETS)
            elif self._expect(Items, entries, set_place, "a list of URLs"):
                for index, (entry, line) in enumerate(zip(entries, entries.lines, strict=True)):
                    fields = _url_only(entry) if isinstance(entry, str) else entry
                    self.entry(fields, name, role, Place(line, f"{set_place.field}[{index}]"))

    def model(self, name: str, fields: Any, place: Place) -> None:
        self._check_name(name, place)
        if self._expect(Fields, fields, place, "policy or aliases"):
            self.fleet.models[name] = self._convert_valid(fields, ModelSettings, {}, place), place

    def entry(self, fields: Any, pool: str, role: Role, place: Place) -> None:
        self.fleet.role_sets.setdefault(pool, {}).setdefault(role, place)
        if not self._expect(Fields, fields, place, "a URL, or keys and values"):
            return
        if isinstance(variable := fields.get("api_key_env"), str):
            fields["api_key_env"] = variable.strip()
        entry = self._convert_valid(fields, WorkerEntry, {"url": ""}, place, _ENTRY_ADVICE)
        if "url" not in fields:
            self._record(place, "url is missing")
        if not isinstance(fields.get("url"), str):
            return
        shared = asdict(entry)
        api_key_env, key_place = shared.pop("api_key_env"), _locate(place, fields, "api_key_env")
        try:
            urls = url_sets.expand(shared.pop("url"), MAX_WORKERS - self._urls_seen)
            self._urls_seen += len(urls)
            for url in urls:
                spec = WorkerSpec(url, **shared, worker_type=role, pool=pool).normalized()
                self._add(DesiredWorker(spec, api_key_env, place, key_place))
        except url_sets.TooManyUrls:
            raise fatal(place.line, f"the fleet has more than {MAX_WORKERS} workers by this line") from None
        except InvalidRequest as error:
            self._record(_locate(place, fields, error.param), error.message)

    def _add(self, worker: DesiredWorker) -> None:
        first = self.fleet.workers.setdefault(parse_address(worker.spec.url).identity, worker)
        if first is not worker:
            self._record(worker.place, f"{worker.spec.url} is already listed ({first.place})")

    def _convert_valid(
        self,
        fields: Fields,
        shape: type[T],
        required: dict[str, Any],
        place: Place,
        advice: Mapping[str, str] = {},
    ) -> T:
        """Convert the valid fields, and record a problem for each invalid one."""
        try:
            return convert(required | fields, shape, from_text=True)
        except InvalidRequest as error:
            valid, first_error, known_problems = required, error, len(self.fleet.problems)
        for key, value in fields.items():
            # Each key of a nested mapping is converted separately, so that all its errors are found.
            parts = [{name: item} for name, item in value.items()] if isinstance(value, Fields) else []
            for part in parts or [value]:
                try:
                    convert(required | {key: part}, shape, from_text=True)
                except InvalidRequest as error:
                    message = advice.get(key) or (error.problem if isinstance(error, InvalidValue) else error.message)
                    self._record(_locate(place, fields, error.param), message)
                    if error.param == key:
                        break
            with suppress(InvalidRequest):
                convert(valid | {key: value}, shape, from_text=True)
                valid = valid | {key: value}
        if len(self.fleet.problems) == known_problems:
            self._record(_locate(place, fields, first_error.param), first_error.message)
        return convert(valid, shape, from_text=True)

    def _check_name(self, name: str, place: Place) -> None:
        try:
            convert(name, Name)
        except InvalidRequest:
            self._record(place, "a name must have 1 to 512 characters, on one line")

    def _expect(self, kind: type, value: Any, place: Place, expected: str) -> bool:
        if value is None:
            self._record(place, f"expected {expected}, and found nothing. Is the file cut short?")
        elif not isinstance(value, kind):
            self._record(place, f"expected {expected}")
        return isinstance(value, kind)

    def _record(self, place: Place, message: str) -> None:
        self.fleet.problems.append(Problem(place, message))
        if len(self.fleet.problems) >= _MAX_PROBLEMS:
            raise InvalidFleet(self.fleet.problems)
