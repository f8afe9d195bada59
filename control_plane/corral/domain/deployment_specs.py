"""What operators declare of a deployment: its engine, how many replicas it has, and how it is rolled out."""

from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from corral.domain.decoding import Input, InvalidValue
from corral.domain.errors import InvalidRequest
from corral.domain.specs import Capacity, Name, Role, WorkerSpec
from corral.domain.specs import Text as LabelText

EngineName = Literal["corral", "vllm", "sglang", "llamacpp"]
#: What `--local-engines` can list.
LOCAL_ENGINES: tuple[str, ...] = (*get_args(EngineName), "command")
NAMESPACE_PATTERN = r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$(?!\n)"
MAX_DEPLOYMENTS, MAX_REPLICAS, MAX_SPEC_BYTES = 200, 1000, 64 << 10
_MAX_POD_DEPTH = 15

Argument = Annotated[str, Meta(max_length=16_384, pattern=r"^[^\x00]*$")]
Arguments = Annotated[tuple[Argument, ...], Meta(max_length=500)]
ReplicaCount = Annotated[int, Meta(ge=0, le=MAX_REPLICAS)]
Gpus = Annotated[int, Meta(ge=0, le=64, description="For each replica. Unset, none are assigned or hidden.")]


class Autoscaling(Input, frozen=True, omit_defaults=True, kw_only=True):
    min: ReplicaCount = 1
    max: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)]
    target_wait_secs: Annotated[float, Meta(ge=0.01, le=3600, description="How long requests may queue.")] = 2.0
    idle_secs: Annotated[float, Meta(gt=0, le=7 * 86_400, description="With no request, it goes to `min`.")] = 600.0

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise InvalidValue("min", f"min is {self.min}, which is above max, {self.max}")

    def clamp(self, count: int) -> int:
        return min(max(count, self.min), self.max)


Replicas = ReplicaCount | Autoscaling


class Canary(Input, frozen=True, omit_defaults=True):
    """A new revision's trial on real requests. With 0 percent or 0 seconds there is none."""

    percent: Annotated[float, Meta(ge=0, le=100)] = 10.0
    secs: Annotated[float, Meta(ge=0, le=7 * 86_400)] = 20.0
    max_error_rate: Annotated[float, Meta(ge=0, le=1, description="On top of the old revision's rate.")] = 0.02
    max_latency_ratio: Annotated[float, Meta(ge=1, le=1000, description="Of its first-token time to the old.")] = 3.0

    @property
    def is_on(self) -> bool:
        return bool(self.percent and self.secs)


class RolloutPolicy(Input, frozen=True, omit_defaults=True):
    max_surge: Annotated[ReplicaCount, Meta(description="Replicas of a role beyond the wanted number.")] = 1
    max_unavailable: Annotated[ReplicaCount, Meta(description="Ready replicas short of the wanted number.")] = 0
    canary: Canary = Canary()

    def __post_init__(self) -> None:
        if not (self.max_surge or self.max_unavailable):
            raise InvalidValue("max_surge", "max_surge and max_unavailable are both 0, so no replica could be replaced")


class Kubernetes(Input, frozen=True, omit_defaults=True):
    namespace: Annotated[str, Meta(pattern=NAMESPACE_PATTERN)]
    image: Annotated[str, Meta(max_length=512, pattern=r"^[!-~]+$(?!\n)")]
    port: Annotated[int, Meta(ge=1, le=65535, description="Unset, the engine's usual one.")] | None = None
    pod: Annotated[dict[str, Any], Meta(description="Merged into the pod's spec.")] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        if _depth(self.pod, _MAX_POD_DEPTH + 1) > _MAX_POD_DEPTH:
            raise InvalidValue("pod", f"it is nested more than {_MAX_POD_DEPTH} deep")
        if wrapper := next((key for key in ("spec", "metadata") if key in self.pod), None):
            raise InvalidValue(f"pod.{wrapper}", "give the fields of the pod's spec directly under pod")
        containers = self.pod.get("containers", [])
        if not (isinstance(containers, list | tuple) and all(isinstance(one, dict) for one in containers)):
            raise InvalidValue("pod.containers", "expected a list of containers")


class RoleSpec(Input, frozen=True, omit_defaults=True):
    replicas: Replicas = 1
    args: Annotated[Arguments, Meta(description="They follow the deployment's own.")] = ()
    gpus: Gpus | None = None
    capacity: Capacity | None = None


class Roles(Input, frozen=True, omit_defaults=True, kw_only=True):
    encode: RoleSpec | None = None
    prefill: RoleSpec
    decode: RoleSpec

    synonyms: ClassVar = {role: role for role in ("encode", "prefill", "decode")}


class DeploymentSpec(Input, frozen=True, omit_defaults=True):
    """A model whose workers Corral starts itself. It needs `engine` and `model`, or `command`."""

    engine: EngineName | None = None
    command: Annotated[Arguments, Meta(description="A program and its arguments, with {port} for its port.")] = ()
    model: Name | None = None
    args: Arguments = ()
    replicas: Annotated[Replicas | None, Meta(description="Unset, 1.")] = None
    roles: Roles | None = None
    gpus: Gpus | None = None
    capacity: Capacity | None = None
    labels: dict[Name, LabelText] = {}  # noqa: RUF012
    rollout: RolloutPolicy = RolloutPolicy()
    kubernetes: Kubernetes | None = None

    def __post_init__(self) -> None:
        if bool(self.engine) == bool(self.command):
            raise InvalidValue("engine", f"give either engine ({', '.join(get_args(EngineName))}) or command")
        if self.command and not self.command[0].strip():
            raise InvalidValue("command[0]", "the program's name is empty")
        if self.model is None and (self.engine or any("{model}" in word for word in (*self.command, *self.args))):
            raise InvalidValue("model", "it is required: a Hugging Face name, or a path")
        if self.model and (self.model.startswith("-") or self.model != self.model.strip()):
            raise InvalidValue("model", "it cannot begin with a dash, or have a space at one end")
        if self.roles and self.replicas is not None:
            raise InvalidValue("replicas", "with roles, each role has its own replicas")
        if self.roles and self.engine == "llamacpp":
            raise InvalidValue("roles", "llama.cpp cannot split a request by roles")
        if self.roles and self.roles.encode and self.engine not in (None, "corral"):
            raise InvalidValue("roles.encode", f"Corral cannot use encode workers of {self.engine}")
        if len(msgspec.json.encode(self)) > MAX_SPEC_BYTES:
            raise InvalidValue("", f"a deployment may take at most {MAX_SPEC_BYTES >> 10} KiB as JSON")
        try:
            WorkerSpec("localhost:1", labels=self.labels).normalized()
        except InvalidRequest as error:
            raise InvalidValue(error.param or "labels", error.message) from None

    @property
    def engine_kind(self) -> str:
        """One of LOCAL_ENGINES."""
        return self.engine or "command"

    @property
    def by_role(self) -> dict[Role, RoleSpec]:
        """Each with the deployment's own fields filled in."""
        given: dict[Role, RoleSpec | None] = {"regular": RoleSpec(1 if self.replicas is None else self.replicas)}
        if self.roles:
            given = {"encode": self.roles.encode, "prefill": self.roles.prefill, "decode": self.roles.decode}
        return {
            role: RoleSpec(
                one.replicas,
                self.args + one.args,
                self.gpus if one.gpus is None else one.gpus,
                one.capacity or self.capacity,
            )
            for role, one in given.items()
            if one
        }

    def with_replicas(self, role: Role, replicas: Replicas) -> "DeploymentSpec":
        if self.roles is None:
            return replace(self, replicas=replicas) if role == "regular" else self
        if (current := getattr(self.roles, role, None)) is None:
            return self
        return replace(self, roles=replace(self.roles, **{role: replace(current, replicas=replicas)}))

    def has_same_replicas_as(self, other: "DeploymentSpec") -> bool:
        """Whether they differ at most in numbers of replicas and in rollout settings, so that none need restart."""
        return self._template() == other._template()

    def _template(self) -> "DeploymentSpec":
        spec = replace(self, rollout=RolloutPolicy())
        for role in self.by_role:
            spec = spec.with_replicas(role, 1)
        return spec


class Scale(Input, frozen=True):
    replicas: Replicas
    role: Annotated[Role | None, Meta(description="Needed if the deployment has roles.")] = None


class Rollback(Input, frozen=True):
    revision: Annotated[int, Meta(ge=1, le=2**31, description="Unset, the last other one that served.")] | None = None


def as_document(spec: DeploymentSpec) -> dict[str, Any]:
    """Without the fields that have their defaults, which msgspec leaves out only where they are the same object."""

    def plain(value: Any) -> Any:
        if not isinstance(value, Input):
            return msgspec.to_builtins(value)
        given = ((field, getattr(value, field.name)) for field in msgspec.structs.fields(value))
        return {field.name: plain(one) for field, one in given if one != field.default and one != {}}

    document: dict[str, Any] = plain(spec)
    return document


def most_replicas(replicas: Replicas) -> int:
    return replicas.max if isinstance(replicas, Autoscaling) else replicas


def describe_replicas(replicas: Replicas) -> str:
    return f"{replicas.min} to {replicas.max}" if isinstance(replicas, Autoscaling) else str(replicas)


def _depth(value: Any, limit: int) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return 1 + max((_depth(item, limit - 1) for item in items), default=0) if items and limit else 0
