"""Selecting the workers for one try at a request: a regular worker, or those of one disaggregation group."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, starmap
from typing import NamedTuple

from corral.domain.errors import Unavailable
from corral.domain.groups import explain_absence, has_vision_tower
from corral.domain.snapshot import Model
from corral.domain.specs import Role
from corral.domain.workers import ServedModel, Worker
from corral.prompts.tokenizer import Tokenizer
from corral.routing.candidates import Candidates
from corral.routing.group_pools import CanaryShare, GroupPools, form_pools
from corral.routing.policies.base import Policy
from corral.routing.pool import Pool
from corral.routing.request import RouteRequest
from corral.routing.reservation import Reservation
from corral.routing.target import Rank, Shared, Target


class PreprocessingConfig(NamedTuple):
    """All that decides how a request becomes token ids and pixels."""

    model: ServedModel
    tokenizer: Tokenizer | None
    max_image_tiles: int | None


class ModelEntry:
    """One model in the routing table."""

    def __init__(
        self,
        model: Model,
        targets: Mapping[str, Target],
        tokenizers: Mapping[str, Tokenizer | None],
        policy_of: Callable[[Model, Role, Hashable], Policy],
        shared: Shared,
        canary_percent: Callable[[Worker], float | None],
    ) -> None:
        def pool(workers: Sequence[Worker], role: Role, key: Hashable) -> Pool:
            return Pool(role, [targets[worker.id] for worker in workers], policy_of(model, role, key), shared)

        self.model = model
        self._tokenizers, self._shared = tokenizers, shared
        by_share: dict[CanaryShare | None, list[Worker]] = {}
        for worker in model.workers:
            percent = canary_percent(worker) if worker.replica_of else None
            share = CanaryShare(worker.replica_of, percent) if worker.replica_of and percent is not None else None
            by_share.setdefault(share, []).append(worker)
        self._all = [group for share, workers in by_share.items() for group in form_pools(workers, share, pool)]
        self._groups = [group for group in self._all if not group.canary]
        #: They get their shares, and what no other group can take.
        self._canaries = [group for group in self._all if group.canary and group.has_ready]
        self._turns = count()

    @cached_property
    def has_ready(self) -> bool:
        return any(group.has_ready for group in self._all)

    def has_ready_for(self, request: RouteRequest) -> bool:
        return any(group.has_ready for group in self._groups) if request.has_left_canary else self.has_ready

    @cached_property
    def common_config(self) -> PreprocessingConfig | None:
        """Set if every ready worker takes token ids. Requests are then tokenized first, for the policy to see."""
        pairs = [(t, g.prompt_pool.ready[0]) for g in self._all if g.has_ready for t in g.answering.ready]
        if pairs and all(answering.is_grpc for answering, _ in pairs):
            # The longest context, so that nothing is refused that some worker could take.
            return max(
                starmap(self.config_of, pairs),
                key=lambda one: (one.model.context_length or math.inf, one.model.max_prompt_tokens or math.inf),
            )
        return None

    @cached_property
    def context_length(self) -> int | None:
        """The shortest that a ready worker reports, so that a request of this length fits wherever it goes."""
        pools = (pool for group in self._groups if group.has_ready for pool in (group.answering, group.prompt_pool))
        models = (model for pool in pools for target in pool.ready for model in target.worker.models)
        return min((m.context_length for m in models if m.id == self.model.id and m.context_length), default=None)

    def config_of(self, answering: Target, prefilling: Target) -> PreprocessingConfig:
        """The answering worker's sampling defaults hold for every leg."""
        facts = prefilling.worker.facts
        assert facts
        model = next(model for model in answering.worker.models if model.id == self.model.id)
        # A CPU takes seconds for each tile.
        tiles = self.model.settings.max_image_tiles or (1 if facts.device == "cpu" else None)
        return PreprocessingConfig(model, self._tokenizers.get(model.tokenizer_hash or ""), tiles)

    def pools(self) -> Iterator[Pool]:
        for group in self._all:
            yield from filter(None, (group.answering, group.prefill, group.encode))

    def choose_group(self, request: RouteRequest) -> GroupPools:
        """Groups with the same score share the requests by their numbers of answering workers."""
        request.ignores_circuits = False
        if self._canaries and not request.failed and (canary := self._due_canary(request)):
            return canary
        if (
            len(self._groups) == 1
            and (group := self._groups[0]).prefill is None
            and group.answering.candidates(request)
        ):
            return group
        groups = self._best_groups(request)
        if not groups:
            # A worker that has been failing is a better chance than none.
            request.ignores_circuits = True
            groups = self._best_groups(request)
        if not groups:
            reason = self.model.unready_reason or "every ready worker has failed this request"
            message = f"The model {self.model.id} cannot be served now: {reason}"
            raise Unavailable(message, code="no_available_workers", param="model")
        if len(groups) > 1:
            sizes = [len(group.answering.candidates(request)) for group in groups]
            turn = next(self._turns) % sum(sizes)
            for group, size in zip(groups, sizes, strict=True):
                if (turn := turn - size) < 0:
                    return group
        return groups[0]

    def is_up(self, request: RouteRequest) -> bool:
        """Whether it has ready workers whose circuits admit the request."""
        return any(group.has_ready and group.score(request) for group in self._all)

    def has_room(self, request: RouteRequest, kept_free: int = 0) -> bool:
        """Whether a request could start now, and leave that many slots free."""
        groups = self._groups if len(self._all) == len(self._groups) == 1 else self._best_groups(request)
        return not groups or any(group.has_room(request, kept_free) for group in groups)

    def has_free_slots(self, request: RouteRequest, count: int) -> bool:
        """Asked once it is known to have room."""
        if not self._has_capacities and not self._shared.has_learned:
            return True
        pools = (pool for group in self._groups for pool in (group.answering, group.prefill) if pool)
        return all(pool.has_free_slots(request, count) for pool in pools)

    @cached_property
    def _has_capacities(self) -> bool:
        return any(worker.spec.capacity for worker in self.model.workers)

    @cached_property
    def only_pool(self) -> Pool | None:
        """Set if all its workers are regular ones."""
        return self._groups[0].answering if len(self._groups) == 1 and not self._groups[0].prefill else None

    @cached_property
    def answering(self) -> list[Target]:
        """Its ready regular and decode workers."""
        return [target for group in self._groups for target in group.answering.ready]

    def can_retry(self, request: RouteRequest) -> bool:
        return request.retries_left > 0 and any(group.has_ready for group in self._best_groups(request))

    def _best_groups(self, request: RouteRequest) -> list[GroupPools]:
        best = _best_of(self._groups, request)
        return (
            best
            if not self._canaries or any(group.has_ready for group in best)
            else _best_of(self._canaries, request) or best
        )

    def _due_canary(self, request: RouteRequest) -> GroupPools | None:
        for group in self._canaries:
            can_take = group.score(request) and group.has_room(request)
            if can_take and group.canary and group.canary.takes(request, self._shared.canary_credit):
                return group
        return None


def _best_of(groups: Sequence[GroupPools], request: RouteRequest) -> list[GroupPools]:
    scores = [(group.score(request), group) for group in groups]
    best = max((score for score, _ in scores if score), default=None)
    return [group for score, group in scores if best and score == best]


class Selection:
    """Chooses and reserves with no await between, so that a drain cannot slip in."""

    def __init__(self, entry: ModelEntry, request: RouteRequest) -> None:
        self._entry = entry
        self._request = request
        self._group = group = entry.choose_group(request)
        self._encoders: Candidates | None = None
        prefill = (group.prompt_pool_for(request) or group.prefill).choose(request) if group.prefill else None
        self.answering = self._reserve(group.answering.choose(request))
        self.prefill = self._reserve(prefill) if prefill else None
        #: The one that computes the prompt.
        self.first = first = self.prefill or self.answering
        self._match = group.prompt_pool.policy.commit(first.rank, request)
        first.queue_prompt(request.prompt.tokens, self._match, is_visible=request.streams or first.target.is_grpc)
        if (shared := first.target.shared).peers:
            shared.changed_pools.update((group.prompt_pool.policy.instance_name, group.answering.policy.instance_name))

    @property
    def config(self) -> PreprocessingConfig:
        return self._entry.config_of(self.answering.target, self.first.target)

    @property
    def is_canary(self) -> bool:
        return self._group.canary is not None

    @property
    def has_other_senders(self) -> bool:
        """Whether the group can still compute the prompt, without the workers that have failed the request."""
        pool = self._group.prompt_pool_for(self._request)
        return pool is not None and bool(pool.candidates(self._request))

    def reserve_encoders(self, content_hashes: Sequence[bytes]) -> list[Reservation]:
        """One for each image, or none if the prefill worker is to take the pixels."""
        pool, request = self._group.encode, self._request
        assert pool
        # The pool is as old as this selection, and a drain may have begun since.
        left = [target for target in pool.ready if target.worker.lifecycle != "active"]
        request.failed += left
        # Kept for the other choices, or the first one's trial at a half-open circuit would shut them out.
        if left or not self._encoders:
            self._encoders = pool.candidates(request)
        if not self._encoders and has_vision_tower(self.first.target.worker):
            return []
        if not self._encoders:
            request.ignores_circuits = True
            self._encoders = pool.candidates(request)
        if not self._encoders:
            reason = explain_absence([target.worker for target in pool.targets], "encode")
            raise Unavailable(
                f"The model {request.model} cannot take images now: {reason}", code="no_available_workers"
            )
        self.first.mark_waiting_for_encoders()
        place = partial(pool.policy.place, self._encoders)
        return [self._reserve(place(replace(request, content_hash=one))) for one in content_hashes]

    def retract_prompt(self) -> None:
        """After a failure: unless the prompt was computed, the policy must not take it for cached."""
        if not self.first.is_answered:
            self._group.prompt_pool.policy.retract(self.first.rank, self._request, self._match)

    def _reserve(self, rank: Rank) -> Reservation:
        return Reservation(rank, self._entry.model.id, self._request.is_suspect)
