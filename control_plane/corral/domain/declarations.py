"""The workflows and notifications that operators declare, by REST or in a fleet file."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import UNSET, Meta, UnsetType, structs

from corral.domain.decoding import Input, InvalidValue, suggestion
from corral.domain.events import EVENT_KINDS
from corral.domain.specs import DrainOptions, Name, Role, Text, VariableName
from corral.domain.worker_summary import WorkerSummary

MAX_WORKFLOWS, MAX_STEPS, MAX_NOTIFICATIONS = 200, 100, 100
MAX_PARAMS_BYTES = 64 << 10
_MAX_PARAMS_DEPTH = 10

SLUG_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$(?!\n)"
Slug = Annotated[str, Meta(pattern=SLUG_PATTERN, description="Up to 64 letters, digits and _.-")]
StepName = Annotated[str, Meta(min_length=1, max_length=64, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$(?!\n)")]
StepNames = StepName | Annotated[tuple[StepName, ...], Meta(max_length=MAX_STEPS)]
Duration = Annotated[float, Meta(ge=0, le=30 * 86_400)]
Params = dict[Name, Any]
_Patterns = Annotated[tuple[Name, ...], Meta(min_length=1, max_length=100)]


class Webhook(Input, frozen=True, omit_defaults=True):
    """Where to POST. A URL that is a secret belongs in `url_env`."""

    url: Annotated[str, Meta(max_length=2000)] | None = None
    url_env: VariableName | None = None
    secret_env: VariableName | None = None

    def __post_init__(self) -> None:
        if (self.url is None) == (self.url_env is None):
            raise InvalidValue("url", "give either url or url_env")
        if self.url is not None and (problem := url_problem(self.url)):
            raise InvalidValue("url", problem)
        if self.url is not None and "@" in urlsplit(self.url).netloc:
            raise InvalidValue("url", "credentials do not belong here; name a variable that holds the URL in url_env")

    @property
    def variables(self) -> dict[str, str]:
        """The names of its environment variables, by field."""
        return {field: name for field in ("url_env", "secret_env") if (name := getattr(self, field))}

    @property
    def shown(self) -> str:
        """For messages. A URL's path may be a secret."""
        return self.url_env or urlsplit(self.url or "").netloc


class Program(Input, frozen=True, omit_defaults=True):
    program: Annotated[Name, Meta(description="A path inside --hooks-dir.")]
    args: Annotated[tuple[Text, ...], Meta(max_length=100)] = ()


class Approval(Input, frozen=True, omit_defaults=True):
    message: Text | None = None


class Pause(Input, frozen=True):
    secs: Duration


class Watch(Input, frozen=True, omit_defaults=True):
    secs: Duration = 60.0
    max_error_rate: Annotated[float, Meta(ge=0, le=1, description="On top of its peers' rate.")] = 0.02
    max_latency_ratio: Annotated[float, Meta(ge=1, le=1000, description="Of its first-token time to theirs.")] = 3.0
    min_requests: Annotated[int, Meta(ge=0, le=2**31, description="With fewer, its checks must pass too.")] = 20


class NoOptions(Input, frozen=True):
    pass


class Condition(Input, frozen=True, omit_defaults=True):
    """The step runs only if all of this holds. A list matches any of its items."""

    pool: Name | Annotated[tuple[Name, ...], Meta(min_length=1)] = ()
    worker_type: Role | Annotated[tuple[Role, ...], Meta(min_length=1)] = ()
    model: Name | Annotated[tuple[Name, ...], Meta(min_length=1)] = ()
    labels: dict[Name, Text] = msgspec.field(default_factory=dict)
    params: Params = msgspec.field(default_factory=dict)

    synonyms: ClassVar = {"role": "worker_type"}

    def __post_init__(self) -> None:
        check_params(self.params)

    def holds(self, worker: WorkerSummary, params: Params) -> bool:
        choices: list[tuple[str | tuple[str, ...], set[str]]] = [
            (self.pool, {worker.pool}),
            (self.worker_type, {worker.worker_type}),
            (self.model, {model.id for model in worker.models}),
        ]
        return (
            all(not wanted or not actual.isdisjoint(as_tuple(wanted)) for wanted, actual in choices)
            and self.labels.items() <= worker.labels.items()
            and all(as_text(params.get(name)) == as_text(value) for name, value in self.params.items())
        )


_OPTIONAL_ACTIONS: dict[str, type[Input]] = {
    "approval": Approval,
    "check": NoOptions,
    "watch": Watch,
    "drain": DrainOptions,
    "resume": NoOptions,
    "remove": DrainOptions,
}
ACTIONS = ("http", "exec", "wait", *_OPTIONAL_ACTIONS)
#: Each runs the built-in workflow of its name as a child job.
LIFECYCLE_ACTIONS = ("drain", "resume", "remove")


class DeclaredStep(Input, frozen=True, omit_defaults=True):
    """A name, and exactly one action."""

    name: StepName
    http: Webhook | UnsetType = UNSET
    exec: Program | UnsetType = UNSET
    wait: Pause | UnsetType = UNSET
    # Null is what YAML makes of `drain:` with nothing after it.
    approval: Approval | UnsetType | None = UNSET
    check: NoOptions | UnsetType | None = UNSET
    watch: Watch | UnsetType | None = UNSET
    drain: DrainOptions | UnsetType | None = UNSET
    resume: NoOptions | UnsetType | None = UNSET
    remove: DrainOptions | UnsetType | None = UNSET
    before: StepNames = ()
    after: StepNames = ()
    when: Condition | None = None
    params: Params = msgspec.field(default_factory=dict)
    retries: Annotated[int, Meta(ge=0, le=1000)] | None = None
    retry_delay_secs: Annotated[float, Meta(ge=0.01, le=86_400)] = 1.0
    timeout_secs: Annotated[float, Meta(gt=0, le=30 * 86_400)] | None = None
    on_failure: Literal["fail", "continue"] = "fail"

    lists_fields: ClassVar = True

    def __post_init__(self) -> None:
        given = [name for name in ACTIONS if getattr(self, name) is not UNSET]
        if not given:
            raise InvalidValue("name", f"the step {self.name!r} does nothing; give it one of {', '.join(ACTIONS)}")
        if len(given) > 1:
            raise InvalidValue(given[1], f"the step {self.name!r} has both {given[0]} and {given[1]}; make two steps")
        if self.options is None:
            structs.force_setattr(self, self.action, _OPTIONAL_ACTIONS[self.action]())
        if self.timeout_secs and self.action in ("wait", "watch"):
            raise InvalidValue("timeout_secs", f"a {self.action} step ends after its secs, and takes no timeout")
        check_params(self.params)

    @property
    def action(self) -> str:
        return next(name for name in ACTIONS if getattr(self, name) is not UNSET)

    @property
    def options(self) -> Any:
        return getattr(self, self.action)


class DeclaredWorkflow(Input, frozen=True, omit_defaults=True):
    """A workflow to run on each selected worker or, under a built-in workflow's name, steps to add to that."""

    description: Text = ""
    params: Annotated[Params, Meta(description="Defaults. A run must give those that are null.")] = msgspec.field(
        default_factory=dict
    )
    steps: Annotated[tuple[DeclaredStep, ...], Meta(max_length=MAX_STEPS)] = ()
    on_failure: Annotated[tuple[DeclaredStep, ...], Meta(max_length=MAX_STEPS)] = ()

    def __post_init__(self) -> None:
        check_params(self.params)

    def all_steps(self) -> Iterator[tuple[str, DeclaredStep]]:
        """Each with its path in the declaration."""
        for section in ("steps", "on_failure"):
            yield from ((f"{section}[{index}]", step) for index, step in enumerate(getattr(self, section)))

    def has_action(self, *actions: str) -> bool:
        return any(step.action in actions for step in self.steps)

    def webhooks(self) -> Iterator[tuple[str, Webhook]]:
        return ((f"{path}.http", step.http) for path, step in self.all_steps() if step.http is not UNSET)


class Notification(Webhook, frozen=True, omit_defaults=True):
    """A receiver of events."""

    name: Slug | None = None
    events: Annotated[Name | _Patterns, Meta(description="Kinds of event, with * as a wildcard.")] = ("*",)
    format: Literal["json", "slack"] = "json"

    def __post_init__(self) -> None:
        super().__post_init__()
        structs.force_setattr(self, "events", as_tuple(self.events))
        for index, pattern in enumerate(self.events):
            if not any(fnmatchcase(kind, pattern) for kind in EVENT_KINDS):
                problem = f"no event has the kind {pattern!r}. {suggestion(pattern, EVENT_KINDS)}"
                raise InvalidValue(f"events[{index}]", problem)

    @property
    def id(self) -> str:
        """Its place in the event log is kept under this. It stays the same when `events` is edited."""
        digest = hashlib.sha256(f"{self.url or self.url_env} {self.format}".encode()).hexdigest()
        words = re.findall(r"[A-Za-z0-9][A-Za-z0-9_.]*", self.url_env or urlsplit(self.url or "").hostname or "")
        return self.name or f"{'-'.join(words)[:50] or 'receiver'}-{digest[:6]}"

    def wants(self, kind: str) -> bool:
        return any(fnmatchcase(kind, pattern) for pattern in self.events)


class RunRequest(Input, frozen=True):
    """Run a declared workflow on the workers that are in `pool`, have all of `labels` and are among `worker_ids`."""

    workflow: Name
    pool: Name | None = None
    labels: dict[Name, Text] = msgspec.field(default_factory=dict)
    worker_ids: tuple[Name, ...] | None = None
    max_unavailable: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    params: Params = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_params(self.params)

    @property
    def has_selector(self) -> bool:
        return self.pool is not None or bool(self.labels) or self.worker_ids is not None


class Decision(Input, frozen=True):
    reason: Text | None = None


def as_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def as_text(value: Any, null: str | None = None) -> Any:
    """With its numbers and booleans as text, as a fleet file and the CLI give them."""
    match value:
        case None:
            return null
        case dict():
            return {name: as_text(item, null) for name, item in value.items()}
        case list() | tuple():
            return [as_text(item, null) for item in value]
    return msgspec.json.encode(value).decode() if isinstance(value, int | float) else value


def with_params_as_text(document: Any, null: str | None = None) -> Any:
    """Params that were given by REST then compare equal to those of their export."""
    if isinstance(document, list | tuple):
        return [with_params_as_text(item, null) for item in document]
    if not isinstance(document, dict):
        return document
    return {name: (as_text if name == "params" else with_params_as_text)(item, null) for name, item in document.items()}


def url_problem(url: str) -> str | None:
    """It never quotes the URL."""
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        is_whole = False
    return None if is_whole and url.isprintable() and " " not in url else "expected an http or https URL"


def check_slug(name: str) -> str:
    try:
        msgspec.convert(name, Slug)
    except msgspec.ValidationError:
        raise InvalidValue(
            "name", "a name has up to 64 letters, digits and _.-, and starts with a letter or digit"
        ) from None
    return name


def check_params(params: Mapping[str, Any]) -> None:
    level: list[Any] = [params]
    for _ in range(_MAX_PARAMS_DEPTH):
        nested = (one.values() if isinstance(one, dict) else one for one in level)
        level = [item for items in nested for item in items if isinstance(item, dict | list)]
    if level or len(msgspec.json.encode(params)) > MAX_PARAMS_BYTES:
        limits = f"{MAX_PARAMS_BYTES >> 10} KiB of JSON, nested {_MAX_PARAMS_DEPTH} deep"
        raise InvalidValue("params", f"it may be at most {limits}")
