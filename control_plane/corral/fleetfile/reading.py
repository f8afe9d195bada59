"""Parsing a fleet file, or flags, into a desired fleet. Parsing continues after a problem, to report them all."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from msgspec.structs import asdict

from corral.domain.address import parse_address
from corral.domain.applies import FleetText
from corral.domain.declarations import MAX_WORKFLOWS
from corral.domain.deployment_specs import MAX_DEPLOYMENTS
from corral.domain.errors import InvalidRequest
from corral.domain.routes import MAX_ROUTES, Route
from corral.domain.specs import DEFAULT_POOL, ModelSettings, Role, WorkerSpec
from corral.fleetfile import tree, url_sets
from corral.fleetfile.declarations import read_checks, read_notifications, read_workflow
from corral.fleetfile.deployments import read_deployment
from corral.fleetfile.fields import FieldReader, locate
from corral.fleetfile.format import (
    EXTENSION_PREFIX,
    ROLE_SETS,
    DesiredFleet,
    DesiredWorker,
    File,
    FleetFile,
    WorkerEntry,
)
from corral.fleetfile.problems import Place, fatal
from corral.fleetfile.tree import Fields, Items

MAX_WORKERS = 20_000
_ENTRY_ADVICE = {
    "api_key": "keys do not belong in the file; name an environment variable in api_key_env",
    "worker_type": f"the role comes from the set that the worker is in: {', '.join(ROLE_SETS)}",
}


def read_file(data: bytes) -> DesiredFleet:
    return read_files([File("", data)])


def read_files(files: Sequence[File]) -> DesiredFleet:
    """All their documents make one fleet."""
    if sum(len(file.content) for file in files) > tree.MAX_BYTES:
        what = "The fleet files together are" if len(files) > 1 else "The fleet file is"
        raise fatal(None, f"{what} larger than {tree.MAX_BYTES // 1_000_000} MB")
    reader = _Reader()
    parser = tree.Parser(reader.problems)
    for file in files:
        name = file.name if len(files) > 1 else ""
        text = tree.decode_text(file.content, name)
        if not (documents := parser.documents(text, name)):
            raise fatal(None, "The fleet file is empty", name)
        reader.fleet.files.append(FleetText(file.name, text))
        for line, root in documents:
            reader.document(root, Place(line, file=name))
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


class _Reader(FieldReader):
    def __init__(self) -> None:
        self.fleet = DesiredFleet()
        super().__init__(self.fleet.problems)
        self._urls_seen = 0

    def document(self, root: Any, start: Place) -> None:
        for section, value, place in self.fields(root, start):
            if section == "pools":
                for name, pool, pool_place in self.fields(value, place):
                    self.pool(name, pool, pool_place)
            elif section == "models":
                for name, settings, model_place in self.fields(value, place):
                    self.model(name, settings, model_place)
            elif section == "routes":
                for name, fields, route_place in islice(self.fields(value, place), MAX_ROUTES + 1):
                    self.route(name, fields, route_place)
            elif section == "deployments":
                for name, fields, deployment_place in islice(self.fields(value, place), MAX_DEPLOYMENTS + 1):
                    self.deployment(name, fields, deployment_place)
            elif section == "workflows":
                for name, fields, workflow_place in islice(self.fields(value, place), MAX_WORKFLOWS + 1):
                    self.workflow(name, fields, workflow_place)
            elif section == "notifications":
                self.fleet.notifications = read_notifications(self, value, place, self.fleet.notifications or {})
            elif section != "$schema" and not section.startswith(EXTENSION_PREFIX):
                self.unknown_key(section, place, FleetFile.__struct_fields__)

    def route(self, name: str, fields: Any, place: Place) -> None:
        self.check_name(name, place)
        if name in self.fleet.routes:
            self.record(place, f"already given ({self.fleet.routes[name][1](None)})")
        elif route := self.convert_whole(fields, Route, place):
            self.fleet.routes[name] = route, partial(locate, place, fields)

    def deployment(self, name: str, fields: Any, place: Place) -> None:
        if name in self.fleet.deployments:
            self.record(place, f"already given ({self.fleet.deployments[name][1](None)})")
        elif found := read_deployment(self, name, fields, place):
            self.fleet.deployments[name] = found

    def workflow(self, name: str, fields: Any, place: Place) -> None:
        if name in self.fleet.workflows:
            self.record(place, f"already given ({self.fleet.workflows[name][1](None)})")
        elif found := read_workflow(self, name, fields, place):
            self.fleet.workflows[name] = found

    def pool(self, name: str, pool: Any, place: Place) -> None:
        self.check_name(name, place)
        for key, entries, set_place in self.fields(pool, place):
            role = ROLE_SETS.get(key.lower())
            if role is None:
                self.unknown_key(key, set_place, ROLE_SETS)
            elif self.expect(Items, entries, set_place, "a list of URLs"):
                for index, (entry, line) in enumerate(zip(entries, entries.lines, strict=True)):
                    fields = _url_only(entry) if isinstance(entry, str) else entry
                    self.entry(fields, name, role, place.at(line, f"{set_place.field}[{index}]"))

    def model(self, name: str, fields: Any, place: Place) -> None:
        self.check_name(name, place)
        if name in self.fleet.models:
            self.record(place, f"already given ({self.fleet.models[name][1]})")
        elif self.expect(Fields, fields, place, "policy or aliases"):
            self.fleet.models[name] = (
                self.convert_valid(read_checks(self, fields, place), ModelSettings, {}, place),
                place,
            )

    def entry(self, fields: Any, pool: str, role: Role, place: Place) -> None:
        self.fleet.role_sets.setdefault(pool, {}).setdefault(role, place)
        if not self.expect(Fields, fields, place, "a URL, or keys and values"):
            return
        if isinstance(variable := fields.get("api_key_env"), str):
            fields["api_key_env"] = variable.strip()
        entry = self.convert_valid(fields, WorkerEntry, {"url": ""}, place, _ENTRY_ADVICE)
        if "url" not in fields:
            self.record(place, "url is missing")
        if not isinstance(fields.get("url"), str):
            return
        shared = asdict(entry)
        api_key_env, key_place = shared.pop("api_key_env"), locate(place, fields, "api_key_env")
        try:
            urls = url_sets.expand(shared.pop("url"), MAX_WORKERS - self._urls_seen)
            self._urls_seen += len(urls)
            for url in urls:
                spec = WorkerSpec(url, **shared, worker_type=role, pool=pool).normalized()
                self._add(DesiredWorker(spec, api_key_env, place, key_place))
        except url_sets.TooManyUrls:
            raise fatal(place.line, f"the fleet has more than {MAX_WORKERS} workers by this line", place.file) from None
        except InvalidRequest as error:
            self.record(locate(place, fields, error.param), error.message)

    def _add(self, worker: DesiredWorker) -> None:
        first = self.fleet.workers.setdefault(parse_address(worker.spec.url).identity, worker)
        if first is not worker:
            self.record(worker.place, f"{worker.spec.url} is already listed ({first.place})")
