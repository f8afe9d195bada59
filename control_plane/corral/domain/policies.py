"""The routing policies' names and parameters. Each parameter is also a flag, under SMG's name where it has one."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_type_hints

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from corral.domain.decoding import Input
from corral.domain.errors import InvalidRequest

PolicyName = Literal[
    "cache_and_load",
    "cache_aware",
    "least_load",
    "power_of_two",
    "round_robin",
    "random",
    "passthrough",
    "prefix_hash",
    "consistent_hashing",
    "manual",
    "bucket",
]
POLICY_NAMES: tuple[PolicyName, ...] = get_args(PolicyName)
# Policies multiply their parameters as floats, and JSON cannot store an infinity.
_MAX_VALUE = 10**15


def _from(minimum: float, description: str, maximum: float | None = None) -> Meta:
    return Meta(ge=minimum, le=maximum, description=description)


class Parameters(Input, frozen=True):
    """The policies' parameters, with their defaults."""

    uncached_weight: Annotated[float, _from(0, "cache_and_load: an uncached token's cost, in queued tokens.")] = 5.0
    decode_weight: Annotated[float, _from(0, "cache_and_load: a running request's cost, in queued tokens.")] = 400.0
    block_size: Annotated[int, _from(1, "The shortest prefix that is indexed, in tokens.", 4096)] = 16
    max_tree_size: Annotated[int, _from(1024, "Prefix index size in characters; a token counts as 4.")] = 1 << 26
    cache_threshold: Annotated[float, _from(0, "cache_aware: the share of a prompt that must be cached.", 1)] = 0.3
    balance_abs_threshold: Annotated[int, _from(0, "cache_aware, bucket: excess load that marks an overload.")] = 64
    balance_rel_threshold: Annotated[float, _from(1, "cache_aware, bucket: load ratio that marks an overload.")] = 1.5
    power_of_two_load_metric: Annotated[
        Literal["expected_wait", "requests", "least_requests"], Meta(description="power_of_two: the load metric.")
    ] = "expected_wait"
    least_load_kv_pressure_weight: Annotated[float, _from(0, "least_load: seconds added at 50% KV use.")] = 0.15
    least_load_default_throughput: Annotated[float, _from(1, "least_load: tokens a second, if unreported.")] = 2000.0
    least_load_mean_prefill_tokens: Annotated[int, _from(1, "least_load: assumed tokens per request.")] = 1024
    prefix_token_count: Annotated[int, _from(1, "prefix_hash: how many leading tokens are hashed.")] = 256
    prefix_hash_load_factor: Annotated[float, _from(1, "prefix_hash: load ratio that marks an overload.")] = 1.25
    prefix_hash_balance_abs_threshold: Annotated[int, _from(0, "prefix_hash: excess load for an overload.")] = 10
    assignment_mode: Annotated[
        Literal["random", "min_load", "min_group", "delegate"], Meta(description="manual: how a new key is placed.")
    ] = "random"
    max_idle_secs: Annotated[float, _from(0, "manual: how long an unused key is kept.")] = 14400.0
    eviction_interval_secs: Annotated[float, _from(0, "manual: how often unused keys are evicted.")] = 60.0
    routing_key_override: Annotated[bool, Meta(description="Pin routing keys to workers under any policy.")] = False
    bucket_adjust_interval_secs: Annotated[float, _from(0, "bucket: how often length ranges are rebalanced.")] = 5.0


def _optional_fields() -> list[tuple[str, Any, None]]:
    """Each parameter as an optional override."""
    hints = get_type_hints(Parameters, include_extras=True)
    return [(name, hints[name] | None, None) for name in Parameters.__struct_fields__]


if TYPE_CHECKING:

    class ParameterChanges(Input, frozen=True): ...

else:
    ParameterChanges = msgspec.defstruct(
        "ParameterChanges",
        _optional_fields(),
        bases=(Input,),
        frozen=True,
        omit_defaults=True,
        module=__name__,
        namespace={"lists_fields": True},
    )


class ModelParameters(ParameterChanges, frozen=True, omit_defaults=True):
    """A model's overrides of the flags. Top-level ones apply to all roles; those under a role, to that role only."""

    regular: ParameterChanges | None = None
    encode: ParameterChanges | None = None
    prefill: ParameterChanges | None = None
    decode: ParameterChanges | None = None

    def __post_init__(self) -> None:
        given = msgspec.to_builtins(self)
        for name, value in given.items():
            by_path = {f"{name}.{n}": v for n, v in value.items()} if isinstance(value, dict) else {name: value}
            for path, number in by_path.items():
                if isinstance(number, int | float) and number > _MAX_VALUE:
                    raise InvalidRequest(f"{path} may be at most {_MAX_VALUE:.0e}", param=f"parameters.{path}")

    def applied_to(self, defaults: Parameters, role: str) -> Parameters:
        given = msgspec.to_builtins(self)
        changes = given | given.get(role, {})
        return replace(defaults, **{name: changes[name] for name in Parameters.__struct_fields__ if name in changes})
