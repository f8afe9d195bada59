"""Dividing a worker's declared capacity between routers, as one queue would: by class, then by the keys' weights."""

from collections.abc import Mapping

from corral.domain.keys import PRIORITY_CLASSES
from corral.domain.routers import KeyDemand, add_demands


def own_slots(capacity: int, own: Mapping[str, KeyDemand], others: Mapping[str, KeyDemand]) -> float:
    """A key's slots go to the routers by their parts of its requests. What nobody asks for, each may use."""
    total, left, slots = add_demands(own, others), float(capacity), 0.0
    for priority in PRIORITY_CLASSES:
        # The modest first, since what they leave of their shares goes to the rest.
        keys = sorted(
            (key for key in total if total[key].priority == priority), key=lambda k: total[k].requests / total[k].weight
        )
        weights = sum(total[key].weight for key in keys)
        for key in keys:
            demand = total[key]
            given = min(demand.requests, left * demand.weight / max(weights, demand.weight))
            slots += given * own[key].requests / demand.requests if key in own else 0
            left, weights = left - given, weights - demand.weight
    return slots + left
