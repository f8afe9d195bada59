"""What operators ask for: workers, changes to them, drains and model settings."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Protocol, get_args

import msgspec
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace

from corral.domain.address import ConnectionMode, parse_address
from corral.domain.checks import MAX_CHECKS, Check
from corral.domain.decoding import Input, InvalidValue, convert
from corral.domain.errors import InvalidRequest
from corral.domain.policies import POLICY_NAMES, ModelParameters, PolicyName

Role = Literal["regular", "encode", "prefill", "decode"]
Runtime = Literal["unspecified", "tokenspeed", "vllm", "sglang", "llamacpp", "trtllm", "mlx", "generic", "external"]
ToolParserName = Literal["qwen", "llama", "mistral", "deepseek", "kimik2", "pythonic", "json", "harmony", "none"]
ReasoningParserName = Literal["qwen3", "deepseek_r1", "kimi", "mistral", "harmony", "none"]
ROLES: tuple[Role, ...] = get_args(Role)
POLICY_LABEL = "policy"
DEFAULT_POOL = "default"
NIXL, MOONCAKE = "NixlConnector", "MooncakeConnector"
# Where a worker came from. Each source prunes only its own.
API_SOURCE, FILE_SOURCE, FLAGS_SOURCE, UP_SOURCE, KUBERNETES_SOURCE = "api", "file", "flags", "up", "kubernetes"
DEPLOYMENT_SOURCE = "deployment"

Name = Annotated[str, Meta(min_length=1, max_length=512, pattern=r"^[^\x00-\x1f]*$(?!\n)")]
Text = Annotated[str, Meta(max_length=4096, pattern=r"^[^\x00]*$")]
ApiKey = Annotated[str, Meta(max_length=4096, description="Sent to the engine as a bearer token.")]
VariableName = Annotated[
    str, Meta(max_length=256, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$(?!\n)", description="An environment variable's name.")
]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Count = Annotated[int, Meta(ge=1, le=1000)]
Priority = Annotated[int, Meta(ge=0, le=1_000_000, description="Higher tiers get all the traffic they can.")]
Cost = Annotated[float, Meta(ge=1e-6, le=1_000_000, description="Divides its share of the traffic.")]
Capacity = Annotated[
    int, Meta(ge=1, le=1_000_000, description="The requests that it runs at once. Unset, it is learned.")
]


def check_api_key(key: object, name: str = "api_key") -> None:
    if isinstance(key, str) and not re.fullmatch(r"[!-~]+", key):
        raise InvalidRequest(f"{name} must be printable ASCII with no spaces or line breaks", param="api_key")


class ModelSpec(Input, frozen=True, omit_defaults=True):
    id: Name
    aliases: tuple[Name, ...] = ()
    context_length: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    tokenizer_path: Name | None = None
    chat_template: Annotated[str, Meta(min_length=1, description="Jinja text, or a file's path.")] | None = None
    tool_parser: ToolParserName | None = None
    reasoning_parser: ReasoningParserName | None = None

    unsupported: ClassVar = frozenset({"model_type"})


class HealthSpec(Input, frozen=True, omit_defaults=True):
    """One worker's departures from the health settings."""

    timeout_secs: Seconds | None = None
    check_interval_secs: Seconds | None = None
    success_threshold: Count | None = None
    failure_threshold: Count | None = None
    disable_health_check: bool | None = None

    unsupported: ClassVar = frozenset({"drain_settle_secs"})


class WorkerFields(Input, frozen=True):
    """What is said of a worker in the same way by REST and in a fleet file."""

    url: str
    connection_mode: ConnectionMode | None = None
    runtime_type: Runtime = "unspecified"
    models: tuple[ModelSpec, ...] = ()
    labels: dict[Name, Text] = msgspec.field(default_factory=dict)
    priority: Priority = 50
    cost: Cost = 1.0
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    kv_connector: Annotated[Name, Meta(description="For a vLLM prefill worker that does not tell it.")] | None = None
    kv_engine_id: Name | None = None
    health: HealthSpec = HealthSpec()
    capacity: Capacity | None = None


class WorkerSpec(WorkerFields, frozen=True):
    """A worker as the operator wants it, less its key. This is what is stored and shown."""

    worker_type: Role = "regular"
    pool: Name = DEFAULT_POOL

    def normalized(self) -> "WorkerSpec":
        """Check what types cannot, and give the URL its one spelling."""
        address = parse_address(self.url)
        if self.connection_mode and address.mode and self.connection_mode != address.mode:
            message = f"connection_mode is {self.connection_mode!r}, but the URL's scheme is {address.scheme!r}"
            raise InvalidRequest(message, param="connection_mode")
        if self.connection_mode == "grpc" and address.path:
            raise InvalidRequest("A gRPC URL has no path", code="invalid_url", param="url")
        if self.bootstrap_port and self.worker_type not in ("prefill", "encode"):
            raise InvalidRequest("Only prefill and encode workers have a bootstrap_port", param="bootstrap_port")
        if self.worker_type == "prefill" and self.kv_connector == MOONCAKE and not self.kv_engine_id:
            raise InvalidRequest(f"{MOONCAKE} needs the worker's kv_engine_id too", param="kv_engine_id")
        if len({model.id for model in self.models}) < len(self.models):
            raise InvalidRequest("models lists an id twice", param="models")
        labels = {name: text.strip().lower() if name == POLICY_LABEL else text for name, text in self.labels.items()}
        if (policy := labels.get(POLICY_LABEL)) is not None and policy not in POLICY_NAMES:
            message = f"The label 'policy' is {policy!r}, which is not one of {', '.join(POLICY_NAMES)}"
            raise InvalidRequest(message, param="labels.policy")
        return replace(self, url=address.url, labels=labels)


class WorkerRequest(WorkerSpec, frozen=True):
    """A worker to add. Only `url` is needed."""

    api_key: ApiKey | None = None

    synonyms: ClassVar = {"runtime": "runtime_type"}
    unsupported: ClassVar = frozenset(
        {
            "dp_base_url",
            "dp_rank",
            "dp_size",
            "http_pool",
            "kv_block_size",
            "kv_role",
            "load_monitor_interval_secs",
            "max_connection_attempts",
            "provider",
            "resilience",
        }
    )

    def __post_init__(self) -> None:
        check_api_key(self.api_key)

    def spec(self) -> WorkerSpec:
        return WorkerSpec(**{name: getattr(self, name) for name in WorkerSpec.__struct_fields__}).normalized()


class WorkerPatch(Input, frozen=True):
    """Fields to change. Labels and health are merged; null removes a label, the key or the capacity."""

    priority: Priority | None = None
    cost: Cost | None = None
    labels: dict[Name, Text | None] | None = None
    health: HealthSpec | None = None
    api_key: ApiKey | UnsetType | None = UNSET
    capacity: Capacity | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        check_api_key(self.api_key)

    def applied_to(self, spec: WorkerSpec) -> WorkerSpec:
        labels = spec.labels | (self.labels or {})
        health = msgspec.to_builtins(spec.health) | msgspec.to_builtins(self.health or {})
        return replace(
            spec,
            priority=spec.priority if self.priority is None else self.priority,
            cost=spec.cost if self.cost is None else self.cost,
            capacity=spec.capacity if self.capacity is UNSET else self.capacity,
            labels={name: value for name, value in labels.items() if value is not None},
            health=convert(health, HealthSpec),
        ).normalized()


class DrainOptions(Input, frozen=True):
    """With `force`, requests still running at `timeout_secs` are cut; at once, if no time is given."""

    timeout_secs: Annotated[float, Meta(ge=0, le=7 * 86_400)] | None = None
    force: bool = False
    reason: Text | None = None


class Maintenance(DrainOptions, frozen=True, kw_only=True):
    """Drain or resume the workers that are in `pool`, have all of `labels` and are among `worker_ids`."""

    action: Literal["drain", "resume"]
    pool: Name | None = None
    labels: dict[Name, Text] = msgspec.field(default_factory=dict)
    worker_ids: tuple[Name, ...] | None = None
    max_unavailable: Annotated[int, Meta(ge=1, le=2**31)] | None = None

    def __post_init__(self) -> None:
        if self.pool is None and not self.labels and self.worker_ids is None:
            raise InvalidRequest("Select the workers by pool, labels or worker_ids", param="pool")
        if self.action == "resume" and (self.force or self.reason or self.timeout_secs is not None):
            raise InvalidRequest("force, reason and timeout_secs are for a drain", param="action")


class WorkerSelection(Protocol):
    """A request that chooses workers. One that gives none of these chooses them all."""

    @property
    def pool(self) -> str | None: ...
    @property
    def labels(self) -> dict[str, str]: ...
    @property
    def worker_ids(self) -> tuple[str, ...] | None: ...


class RolePolicies(Input, frozen=True, omit_defaults=True):
    regular: PolicyName | None = None
    encode: PolicyName | None = None
    prefill: PolicyName | None = None
    decode: PolicyName | None = None

    synonyms: ClassVar = {role: role for role in ROLES}


class ModelSettings(Input, frozen=True):
    """A model's routing policy (one name, or one for each role), its other names, its checks and its limits."""

    policy: PolicyName | RolePolicies | None = None
    aliases: tuple[Name, ...] = ()
    max_image_tiles: Annotated[Count, Meta(description="The most tiles of an image whose detail is auto.")] | None = (
        None
    )

    parameters: ModelParameters | None = None
    checks: (
        Annotated[tuple[Check, ...], Meta(max_length=MAX_CHECKS, description="Unset, the built-in check runs.")] | None
    ) = None
    first_token_timeout_secs: Seconds | None = None

    def __post_init__(self) -> None:
        names = [check.name for check in self.checks or ()]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise InvalidValue(f"checks[{index}].name", f"there is already a check named {name!r}")

    def policy_in_force(self, role: Role, defaults: Mapping[Role, PolicyName]) -> PolicyName:
        return self.policy_for(role) or defaults[role]

    def policy_for(self, role: Role) -> PolicyName | None:
        if isinstance(self.policy, RolePolicies):
            policy: PolicyName | None = getattr(self.policy, role)
            return policy
        return self.policy

    def in_words(self) -> str:
        policy: str | None
        if isinstance(self.policy, RolePolicies):
            policy = ", ".join(f"{name} for {role}" for role in ROLES if (name := self.policy_for(role)))
        else:
            policy = self.policy
        aliases = f"the aliases {', '.join(self.aliases)}" if self.aliases else "no aliases"
        extra = f", max_image_tiles {self.max_image_tiles}" if self.max_image_tiles else ""
        extra += f", the parameters {msgspec.json.encode(self.parameters).decode()}" if self.parameters else ""
        if self.checks is not None:
            extra += f", the checks {', '.join(check.name for check in self.checks)}" if self.checks else ", no checks"
        if self.first_token_timeout_secs:
            extra += f", first_token_timeout_secs {self.first_token_timeout_secs:g}"
        return f"{f'the policy {policy}' if policy else 'the default policy'}{extra}, and {aliases}"
