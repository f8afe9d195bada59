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


@dataclass(slots=True)
class _Account:
    """The service that one class's keys have had."""

    #: By key, its tokens divided by its weight.
    served: dict[str, float] = field(default_factory=dict)
    #: The keys whose service the other routers have yet to hear of.
    changed: set[str] = field(default_factory=set)
    weights: dict[str, float] = field(default_factory=dict)
    #: How far service has come. A key that has been idle starts here, and so has saved up nothing.
    clock: float = 0.0


class Accounts(dict[PriorityClass, _Account]):
    """Models that share workers share these, since their requests compete for the same slots."""

    def __init__(self) -> None:
        super().__init__({name: _Account() for name in PRIORITY_CLASSES})


@dataclass(eq=False, slots=True)
class Flow(Generic[T]):
    """One key's waiting requests, in order of arrival."""

    waiting: dict["Entry[T]", None] = field(default_factory=dict)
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
    account: _Account | None = None

    def settle(self, tokens: int) -> None:
        """Once the request has ended, its real tokens replace the estimate."""
        assert self.account
        self.account.changed.add(self.caller.id)
        self.account.served[self.caller.id] += (tokens - self.charged) / self.account.weights.get(
            self.caller.id, self.caller.weight
        )
        if tokens:
            self.flow.usual_extra_tokens += (tokens - self.prompt_tokens - self.flow.usual_extra_tokens) * _USUAL_WEIGHT


@dataclass(slots=True)
class _Class(Generic[T]):
    flows: dict[str, Flow[T]] = field(default_factory=dict)
    #: Those with requests that wait.
    backlogged: dict[Flow[T], None] = field(default_factory=dict)
    count: int = 0
    passed_over: int = 0


class FairQueue(Generic[T]):
    """Start-time fair queueing, under strict priorities that let no class starve."""

    def __init__(self) -> None:
        self._classes: dict[PriorityClass, _Class[T]] = {name: _Class() for name in PRIORITY_CLASSES}
        self.accounts = Accounts()
        self.count = 0

    def counts(self) -> dict[PriorityClass, int]:
        return {name: one.count for name, one in self._classes.items()}

    def served(self, entry: Entry[T]) -> float:
        account = self.accounts[entry.caller.priority]
        return account.served.get(entry.caller.id, account.clock)

    def add(self, item: T, caller: Caller, prompt_tokens: int, now: float, *, goes_first: bool = False) -> Entry[T]:
        """`goes_first` puts it ahead of its key's other requests."""
        own, account = self._classes[caller.priority], self.accounts[caller.priority]
        flow = own.flows.setdefault(caller.id, Flow())
        entry = Entry(item, caller, prompt_tokens, now, flow)
        if (earlier := account.weights.setdefault(caller.id, caller.weight)) != caller.weight:
            lead = max(self.served(entry) - account.clock, 0) * earlier / caller.weight
            account.served[caller.id], account.weights[caller.id] = account.clock + lead, caller.weight
        if not flow.waiting:
            account.served[caller.id], own.backlogged[flow] = max(self.served(entry), account.clock), None
        if goes_first:
            flow.waiting = {entry: None} | flow.waiting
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
            if one.passed_over >= _MAX_PASSED_OVER and now - (entry := self._next_of(one)).arrived_at >= _STARVING_SECS:
                return entry, True
        return self._next_of(waiting[0]), False

    def in_turn(self, most: int) -> Iterator[list[Entry[T]]]:
        """Each key's oldest requests, in the order of the keys' turns, and no more than `most` in all."""
        for one in self._classes.values():
            for flow in sorted(one.backlogged, key=lambda flow: self.served(flow.first)):
                yield (entries := list(islice(flow.waiting, most)))
                if (most := most - len(entries)) <= 0:
                    return

    def start(self, entry: Entry[T]) -> None:
        self.remove(entry)
        caller = entry.caller
        entry.account = account = self.accounts[caller.priority]
        account.clock, self._classes[caller.priority].passed_over = max(account.clock, self.served(entry)), 0
        entry.charged = max(entry.prompt_tokens + entry.flow.usual_extra_tokens, 1)
        account.served[caller.id] = self.served(entry) + entry.charged / caller.weight
        account.changed.add(caller.id)
        self.pass_over(caller.priority)

    def pass_over(self, by: PriorityClass) -> None:
        for name in PRIORITY_CLASSES[PRIORITY_CLASSES.index(by) + 1 :]:
            self._classes[name].passed_over += bool(self._classes[name].count)

    def newest_of_each_key(self) -> Iterator[Entry[T]]:
        return (next(reversed(flow.waiting)) for one in self._classes.values() for flow in one.backlogged)

    def _next_of(self, one: _Class[T]) -> Entry[T]:
        return min((flow.first for flow in one.backlogged), key=self.served)
