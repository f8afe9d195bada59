"""The order in which one model's waiting requests start: by class, and within a class by each key's weighted tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from corral.domain.access import Caller
from corral.domain.keys import PRIORITY_CLASSES, PriorityClass

T = TypeVar("T")

# A class that has been passed over this often, for this long, gets the next turn.
_MAX_PASSED_OVER, _STARVING_SECS = 10, 3.0
_USUAL_WEIGHT = 0.2


@dataclass(eq=False, slots=True)
class Flow(Generic[T]):
    """One key's waiting requests, in order of arrival."""

    waiting: dict["Entry[T]", None] = field(default_factory=dict)
    #: The tokens that it has been served, divided by its weight.
    served: float = 0.0
    #: What its requests take beyond their prompts' estimates.
    usual_extra_tokens: float = 0.0

    @property
    def first(self) -> "Entry[T]":
        return next(iter(self.waiting))


@dataclass(eq=False, slots=True)
class Entry(Generic[T]):
    item: T
    caller: Caller
    prompt_tokens: int
    arrived_at: float
    flow: Flow[T]
    charged: float = 0.0

    def settle(self, tokens: int) -> None:
        """Once the request has ended, its real tokens replace the estimate."""
        flow = self.flow
        flow.served += (tokens - self.charged) / self.caller.weight
        flow.usual_extra_tokens += (tokens - self.prompt_tokens - flow.usual_extra_tokens) * _USUAL_WEIGHT


@dataclass(slots=True)
class _Class(Generic[T]):
    flows: dict[str, Flow[T]] = field(default_factory=dict)
    #: Those with requests that wait.
    backlogged: dict[Flow[T], None] = field(default_factory=dict)
    #: How far service has come. A key that has been idle starts here, and so has saved up nothing.
    clock: float = 0.0
    count: int = 0
    passed_over: int = 0

    @property
    def next(self) -> Entry[T]:
        return min(self.backlogged, key=lambda flow: flow.served).first


class FairQueue(Generic[T]):
    """Start-time fair queueing, under strict priorities that let no class starve."""

    def __init__(self) -> None:
        self._classes: dict[PriorityClass, _Class[T]] = {name: _Class() for name in PRIORITY_CLASSES}
        self.count = 0

    def counts(self) -> dict[PriorityClass, int]:
        return {name: one.count for name, one in self._classes.items()}

    def add(self, item: T, caller: Caller, prompt_tokens: int, now: float) -> Entry[T]:
        own = self._classes[caller.priority]
        flow = own.flows.setdefault(caller.id, Flow())
        if not flow.waiting:
            flow.served, own.backlogged[flow] = max(flow.served, own.clock), None
        entry = Entry(item, caller, prompt_tokens, now, flow)
        flow.waiting[entry] = None
        own.count, self.count = own.count + 1, self.count + 1
        return entry

    def remove(self, entry: Entry[T]) -> None:
        own, flow = self._classes[entry.caller.priority], entry.flow
        del flow.waiting[entry]
        if not flow.waiting:
            del own.backlogged[flow]
        own.count, self.count = own.count - 1, self.count - 1
        own.passed_over = own.passed_over if own.count else 0

    def next(self, now: float) -> tuple[Entry[T], bool]:
        """The request whose turn it is, and whether that is because its class was starving."""
        waiting = [one for one in self._classes.values() if one.count]
        for one in reversed(waiting):
            if one.passed_over >= _MAX_PASSED_OVER and now - (entry := one.next).arrived_at >= _STARVING_SECS:
                return entry, True
        return waiting[0].next, False

    def in_turn(self, most: int) -> Iterator[list[Entry[T]]]:
        """Each key's oldest requests, in the order of the keys' turns, and no more than `most` in all."""
        for one in self._classes.values():
            for flow in sorted(one.backlogged, key=lambda flow: flow.served):
                yield (entries := list(islice(flow.waiting, most)))
                if (most := most - len(entries)) <= 0:
                    return

    def start(self, entry: Entry[T]) -> None:
        self.remove(entry)
        own, flow = self._classes[entry.caller.priority], entry.flow
        own.clock, own.passed_over = max(own.clock, flow.served), 0
        entry.charged = max(entry.prompt_tokens + flow.usual_extra_tokens, 1)
        flow.served += entry.charged / entry.caller.weight
        for name in PRIORITY_CLASSES[PRIORITY_CLASSES.index(entry.caller.priority) + 1 :]:
            self._classes[name].passed_over += bool(self._classes[name].count)

    def newest_of_each_key(self) -> Iterator[Entry[T]]:
        return (next(reversed(flow.waiting)) for one in self._classes.values() for flow in one.backlogged)
