"""The models that a route leads a request to, in the order to try them."""

import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from corral.domain.routes import MAX_ROUTE_DEPTH
from corral.domain.snapshot import Snapshot

# Bounds the work for routes that lead to many other routes.
_MAX_VISITED = 256


class RouteTarget(NamedTuple):
    model: str
    #: For another side of a split, the models of the conversation's own side. It is used only if they are all down.
    replaces: tuple[str, ...] = ()


def targets(snapshot: Snapshot, name: str, allowed: Sequence[str], conversation: bytes) -> list[RouteTarget]:
    """The conversation's side of the split, the fallbacks, then the other sides. Only those that the caller may use."""
    rights = {snapshot.aliases.get(one, one) for one in allowed} if allowed else None
    visited = 0

    def walk(name: str, depth: int, replaces: tuple[str, ...], *, is_granted: bool) -> list[RouteTarget]:
        nonlocal visited
        route, visited = snapshot.find_route(name), visited + 1
        if route is None:
            model = snapshot.aliases.get(name, name)
            return [RouteTarget(model, replaces)] if is_granted or rights is None or model in rights else []
        if depth >= MAX_ROUTE_DEPTH or visited > _MAX_VISITED:
            return []
        # A key that names a route may use its split. A fallback needs a right of its own.
        is_granted = is_granted or name in allowed
        found: list[RouteTarget] = []
        sides = iter(_ranked(name, route.split, conversation))
        for side in sides:
            if found := walk(side, depth + 1, replaces, is_granted=is_granted):
                break
        own_side = (*replaces, *(target.model for target in found))
        for fallback in route.fallback:
            found += walk(fallback, depth + 1, replaces, is_granted=False)
        for side in sides:
            found += walk(side, depth + 1, own_side, is_granted=is_granted)
        return found

    # A model is listed again only if it can then be used sooner, as a fallback that is also an inner route's side.
    found: list[RouteTarget] = []
    conditions: dict[str, set[str]] = {}
    for target in walk(name, 0, (), is_granted=False):
        if target.model not in conditions or not conditions[target.model].issubset(target.replaces):
            conditions[target.model] = set(target.replaces)
            found.append(target)
    return found


def _ranked(route: str, split: Mapping[str, float], conversation: bytes) -> list[str]:
    """By weighted rendezvous hashing, so that routers agree, and a change of weights moves the fewest conversations."""

    def distance(side: str) -> float:
        digest = blake2b(f"{route}\n{side}\n".encode() + conversation, digest_size=6).digest()
        return -math.log((int.from_bytes(digest) + 1) / (2**48 + 1)) / split[side]

    return sorted((side for side in split if split[side]), key=distance)
