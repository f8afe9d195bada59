"""The routing policies, by name."""

from collections.abc import Callable

from corral.domain.specs import PolicyName
from corral.routing.policies.base import Policy
from corral.routing.policies.consistent_hashing import ConsistentHashing
from corral.routing.policies.least_load import LeastLoad
from corral.routing.policies.round_robin import RoundRobin

POLICIES: dict[PolicyName, Callable[[], Policy]] = {
    "round_robin": RoundRobin,
    "least_load": LeastLoad,
    "consistent_hashing": ConsistentHashing,
}
