"""The models that a route leads a request to, in the order to try them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from corral.domain.routes import MAX_ROUTE_DEPTH
from corral.domain.snapshot import Snapshot

# Bounds the work for routes that lead to many other routes.
_MAX_VISITED = 256


class RouteTarget(NamedTuple):
    model: str
    #: It is another side of a split, which takes the request only if all before it are down, not just full.
    is_other_side: bool


def targets(snapshot: Snapshot, name: str, allowed: Sequence[str], conversation: bytes) -> list[RouteTarget]:
    """The conversation's side of the split, the fallbacks, then the other sides. Only those that the caller may use."""
    rights = {snapshot.aliases.get(one, one) for one in allowed} if allowed else None
    found: dict[str, RouteTarget] = {}
    visited = 0

    def walk(name: str, depth: int, *, is_granted: bool, is_other_side: bool) -> Iterator[RouteTarget]:
        nonlocal visited
        route, visited = snapshot.find_route(name), visited + 1
        if route is None:
            if (model := snapshot.aliases.get(name, name)) and (is_granted or rights is None or model in rights):
                yield RouteTarget(model, is_other_side)
            return
        if depth >= MAX_ROUTE_DEPTH or visited > _MAX_VISITED:
            return
        # A key that names a route may use its split. A fallback needs a right of its own.
        is_granted = is_granted or name in allowed
        has_side = False
        sides = iter(_ranked(name, route.split, conversation))
        for side in sides:
            for target in walk(side, depth + 1, is_granted=is_granted, is_other_side=is_other_side):
                has_side = True
                yield target
            if has_side:
                break
        for fallback in route.fallback:
            yield from walk(fallback, depth + 1, is_granted=False, is_other_side=is_other_side)
        for side in sides:
            yield from walk(side, depth + 1, is_granted=is_granted, is_other_side=True)

    for target in walk(name, 0, is_granted=False, is_other_side=False):
        found.setdefault(target.model, target)
    return list(found.values())


def _ranked(route: str, split: Mapping[str, float], conversation: bytes) -> list[str]:
    """By weighted rendezvous hashing, so that routers agree, and a change of weights moves the fewest conversations."""

    def distance(side: str) -> float:
        digest = blake2b(f"{route}\n{side}\n".encode() + conversation, digest_size=6).digest()
        return -math.log((int.from_bytes(digest) + 1) / (2**48 + 1)) / split[side]

    return sorted((side for side in split if split[side]), key=distance)
