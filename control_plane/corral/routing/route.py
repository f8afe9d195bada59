"""The ways in which one model can be served: by regular workers, or by a team."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

from corral.domain.errors import Unavailable
from corral.domain.snapshot import Model
from corral.domain.specs import Role
from corral.domain.teams import explain_absence, has_tower
from corral.domain.workers import ServedModel, Worker
from corral.prompts.tokenizer import Tokenizer
from corral.routing.candidates import Candidates
from corral.routing.policies.base import Policy
from corral.routing.pool import Pool
from corral.routing.request import RouteRequest
from corral.routing.target import Rank, Target


class Reading(NamedTuple):
    """All that decides how a request becomes token ids and pixels."""

    model: ServedModel
    tokenizer: Tokenizer | None
    max_image_tiles: int | None


@dataclass(frozen=True)
class Lane:
    #: Regular workers, or a team's decode workers.
    answering: Pool
    prefill: Pool | None = None
    #: The prefill workers that need no encoder.
    towers: Pool | None = None
    encode: Pool | None = None

    @property
    def has_ready(self) -> bool:
        return bool(self.answering.ready and self.reading.ready)

    @property
    def reading(self) -> Pool:
        """The workers that compute the prompt."""
        return self.prefill or self.answering

    def standing(self, request: RouteRequest) -> tuple[bool, bool, int] | None:
        """Higher is better. None if it cannot take the request."""
        ranks = self.answering.candidates(request)
        if not ranks or (self.prefill and not self.prefill.candidates(request)):
            return None
        return self._prefill_pool(request) is not None, self.has_ready, ranks.ranks[0].target.worker.spec.priority

    def can_read(self, request: RouteRequest) -> bool:
        return (pool := self._prefill_pool(request)) is not None and bool(pool.candidates(request))

    def choose(self, request: RouteRequest) -> tuple[Rank, Rank | None]:
        prefill = (self._prefill_pool(request) or self.prefill).choose(request) if self.prefill else None
        return self.answering.choose(request), prefill

    def find_encoders(self, request: RouteRequest, reader: Target) -> Candidates | None:
        """None if the worker that reads the prompt is to take the pixels."""
        assert self.encode
        if candidates := self.encode.candidates(request):
            return candidates
        if has_tower(reader.worker):
            return None
        request.ignores_circuits = True
        if candidates := self.encode.candidates(request):
            return candidates
        reason = explain_absence([target.worker for target in self.encode.targets], "encode")
        raise Unavailable(f"The model {request.model} cannot take images now: {reason}", code="no_available_workers")

    def _prefill_pool(self, request: RouteRequest) -> Pool | None:
        """The workers that can read this request's prompt, images included."""
        if not (request.may_have_images and self.encode and self.towers) or self.encode.candidates(request):
            return self.reading
        return self.towers if self.towers.candidates(request) else None


class Route:
    def __init__(
        self,
        model: Model,
        targets: Mapping[str, Target],
        tokenizers: Mapping[str, Tokenizer | None],
        policy_of: Callable[[Model, Role, str], Policy],
        troubled: Collection[Target],
    ) -> None:
        def pool(workers: Sequence[Worker], role: Role, family: str) -> Pool:
            return Pool([targets[worker.id] for worker in workers], policy_of(model, role, family), troubled)

        self.model = model
        self.tokenizers = tokenizers
        regular = [worker for worker in model.workers if worker.spec.worker_type == "regular"]
        self._lanes = [Lane(pool(regular, "regular", ""))] if regular else []
        for team in model.teams:
            roles: tuple[Role, ...] = ("decode", "prefill", "encode")
            decode, prefill, encode = (pool(team.members(role), role, team.family) for role in roles)
            towers = pool(list(filter(has_tower, team.members("prefill"))), "prefill", team.family)
            self._lanes.append(Lane(decode, prefill, towers, encode))
        self._turns = count()

    @property
    def has_ready(self) -> bool:
        return any(lane.has_ready for lane in self._lanes)

    @cached_property
    def common_reading(self) -> Reading | None:
        """If every ready worker takes token ids, how one of them reads, so that a choice can go by the tokens."""
        lanes = [lane for lane in self._lanes if lane.has_ready]
        if lanes and all(t.worker.endpoint.address.mode == "grpc" for lane in lanes for t in lane.answering.ready):
            readings = (self.reading_of(t, lane.reading.ready[0]) for lane in lanes for t in lane.answering.ready)
            # The longest context, so that nothing is refused that some worker could take.
            return max(readings, key=lambda reading: reading.model.context_length or math.inf)
        return None

    def reading_of(self, answering: Target, reader: Target) -> Reading:
        """The answering worker's sampling defaults hold for every leg."""
        facts = reader.worker.facts
        assert facts
        model = next(model for model in answering.worker.models if model.id == self.model.id)
        # A CPU takes seconds for each tile.
        tiles = self.model.settings.max_image_tiles or (1 if facts.device == "cpu" else None)
        return Reading(model, self.tokenizers.get(model.tokenizer_hash or ""), tiles)

    def pools(self) -> Iterator[Pool]:
        for lane in self._lanes:
            yield from filter(None, (lane.answering, lane.prefill, lane.encode))

    def choose_lane(self, request: RouteRequest) -> Lane:
        """Lanes of one standing share the requests by their numbers of answering workers."""
        request.ignores_circuits = False
        if len(self._lanes) == 1 and (lane := self._lanes[0]).prefill is None and lane.answering.candidates(request):
            return lane
        lanes = self._best_lanes(request)
        if not lanes:
            # A worker that has been failing is a better chance than none.
            request.ignores_circuits = True
            lanes = self._best_lanes(request)
        if not lanes:
            reason = self.model.unready_reason or "every ready worker has failed this request"
            message = f"The model {self.model.id} cannot be served now: {reason}"
            raise Unavailable(message, code="no_available_workers", param="model")
        if len(lanes) > 1:
            sizes = [len(lane.answering.candidates(request)) for lane in lanes]
            turn = next(self._turns) % sum(sizes)
            for lane, size in zip(lanes, sizes, strict=True):
                if (turn := turn - size) < 0:
                    return lane
        return lanes[0]

    def can_move(self, request: RouteRequest) -> bool:
        return request.retries_left > 0 and any(lane.has_ready for lane in self._best_lanes(request))

    def _best_lanes(self, request: RouteRequest) -> list[Lane]:
        standings = [(lane.standing(request), lane) for lane in self._lanes]
        best = max((standing for standing, _ in standings if standing), default=None)
        return [lane for standing, lane in standings if best and standing == best]
