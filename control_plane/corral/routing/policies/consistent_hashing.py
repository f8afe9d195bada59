"""The same routing key goes to the same worker, on every router."""

import random
from collections.abc import Sequence
from hashlib import blake2b

from corral.routing.request import RouteRequest
from corral.routing.target import Rank

_KEY_HEADERS = ("x-smg-routing-key", "authorization", "x-forwarded-for", "cookie")


class ConsistentHashing:
    """Rendezvous hashing: when a worker joins or leaves, only its own keys move."""

    def choose(self, candidates: Sequence[Rank], request: RouteRequest) -> Rank:
        given = next(filter(None, map(request.headers.get, _KEY_HEADERS)), None)
        key = request.content_hash.hex() if request.content_hash else given
        if key is None:
            return random.choice(candidates)
        return max(candidates, key=lambda rank: blake2b(f"{rank.name} {key}".encode(), digest_size=8).digest())
