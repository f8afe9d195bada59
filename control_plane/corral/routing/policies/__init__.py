"""The routing policies, by name."""

from corral.domain.policies import PolicyName
from corral.routing.policies.base import Policy
from corral.routing.policies.bucket import Bucket
from corral.routing.policies.by_load import LeastLoad, PowerOfTwo
from corral.routing.policies.cache_and_load import CacheAndLoad
from corral.routing.policies.cache_aware import CacheAware
from corral.routing.policies.hashing import ConsistentHashing, PrefixHash
from corral.routing.policies.manual import Manual
from corral.routing.policies.simple import Passthrough, Random, RoundRobin

POLICIES: dict[PolicyName, type[Policy]] = {
    "cache_and_load": CacheAndLoad,
    "cache_aware": CacheAware,
    "least_load": LeastLoad,
    "power_of_two": PowerOfTwo,
    "round_robin": RoundRobin,
    "random": Random,
    "passthrough": Passthrough,
    "prefix_hash": PrefixHash,
    "consistent_hashing": ConsistentHashing,
    "manual": Manual,
    "bucket": Bucket,
}
