"""The same routing key goes to the same worker, on every router."""

import random
from collections.abc import Sequence
from hashlib import blake2b

from corral.routing.policies.base import RouteRequest
from corral.routing.target import Rank

_KEY_HEADERS = ("x-smg-routing-key", "authorization", "x-forwarded-for", "cookie")


class ConsistentHashing:
    """Rendezvous hashing: when a worker joins or leaves, only its own keys move."""

    def choose(self, candidates: Sequence[Rank], request: RouteRequest) -> Rank:
        key = next(filter(None, map(request.headers.get, _KEY_HEADERS)), None)
        if key is None:
            return random.choice(candidates)
        return max(candidates, key=lambda rank: blake2b(f"{rank.name} {key}".encode(), digest_size=8).digest())
