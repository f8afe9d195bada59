"""Serving a parsed request by one model, or by the models behind a route."""

from collections.abc import Mapping, Sequence
from random import randbytes
from urllib.parse import quote

from corral.dispatch.admission import Slot
from corral.dispatch.failover import Failover
from corral.dispatch.router import Router
from corral.domain.access import unauthorized
from corral.domain.engine_errors import EngineError, TransportError
from corral.domain.errors import CorralError, NotFound, Overloaded, Unavailable
from corral.gateway import conversations
from corral.gateway.apis.base import Api
from corral.routing import routes
from corral.routing.request import ROUTING_KEY_HEADER, RouteRequest
from corral.routing.routes import RouteTarget

_MODEL_HEADER = b"x-corral-model"


async def serve_model(
    router: Router, api: Api, model: str, allowed: Sequence[str], slot: Slot | None, *, may_wait: bool = True
) -> None:
    request, context, queues = api.request, api.exchange.context, router.queues
    route = RouteRequest(model, request.headers, allowed, streams=request.streams, max_tokens=request.max_tokens)
    route.runs_model, context.counts = api.runs_model, router.counts_of(model)
    route.may_wait_for_replica = may_wait

    # Wait for a deployment's first replica, which brings the tokenizer
    if router.table.awaits_replica(route):
        api.exchange.keep_alive = api.keep_alive if request.streams else b""
        router.drain_news.set()  # the report starts the replica
        (await queues.wait(route, context, len(request.body), slot)).settle(0)

    # Preprocess
    await api.preprocess(route, router.table.find(route).common_config)
    context.estimated_prompt_tokens = route.prompt.tokens if api.runs_model else None
    api.exchange.keep_alive = api.keep_alive if request.streams else b""

    # Queue. From the request's turn to the selection of its worker there is no await.
    place, is_interactive = None, api.runs_model and context.caller.priority == "interactive"
    size = len(request.body) + len(route.prompt.data) + api.images.size
    if api.runs_model and not queues.can_start(route, context):
        api.images.release_slot()  # its pixels now count toward the queue's bytes
        place = await queues.wait(route, context, size, slot)
    own_queue = queues.begin_interactive(route) if is_interactive else None

    # Select, dispatch and stream
    try:
        if context.queue_secs and context.caller.key_id in router.snapshot.revoked_key_ids:
            raise unauthorized(f"The key {context.caller.name!r} was revoked while this request waited")
        with Failover(router, route, context, request.body) as failover:
            while True:
                try:
                    async with failover.attempt() as attempt:
                        await api.serve(attempt)
                    return
                except (EngineError, NotFound, Unavailable) as error:
                    await failover.prepare_retry(error, can_resume=api.can_resume)
                # A worker that has died seems to have room, and would otherwise be a way round the queue.
                must_queue = api.runs_model and not (context.output_tokens or queues.can_retry_at_once(route))
                if must_queue or router.table.awaits_replica(route):
                    api.images.release_slot()
                    earlier, place = place, await queues.wait(route, context, size, slot, is_retry=True)
                    if earlier:
                        earlier.settle(0)
    finally:
        if own_queue:
            own_queue.count_interactive(-1)
        if place:
            place.settle(context.used_prompt_tokens + context.output_tokens)


async def serve_route(router: Router, api: Api, name: str, slot: Slot | None) -> None:
    """Moves on to the route's next model for as long as the client has had no output."""
    exchange, context = api.exchange, api.exchange.context
    conversation = await api.request.scan(conversations.identify, api.request)
    if name not in router.snapshot.routes and ROUTING_KEY_HEADER not in api.request.headers:
        conversation = randbytes(8)  # a deployment's canary must get its share, however few the conversations are
    context.route, allowed = name, context.caller.models
    failures: dict[str, CorralError] = {}
    refusing_canaries: set[str] = set()
    has_waited = False
    while True:
        # The route is read again for each model, since it may have moved while the request waited.
        targets = routes.targets(router.snapshot, name, allowed, conversation)
        if (model := _next_target(router, api, targets, failures)) is None:
            if has_waited or (model := _starting_target(router, targets, failures)) is None:
                raise next(reversed(failures.values()), None) or router.table.refuse_model(name, allowed)
            has_waited = True
        context.forget_output()
        exchange.added_headers.append((_MODEL_HEADER, quote(model, safe="/:@+=, ").encode()))
        try:
            await serve_model(
                router, type(api)(api.request, exchange, api.images), model, (), slot, may_wait=has_waited
            )
        except (EngineError, NotFound, Unavailable, Overloaded) as error:
            if exchange.begun or not (_may_fall_back(error) or router.table.is_only_canary(model)):
                raise
            failures.pop(model, None)
            failures[model] = error
            if isinstance(error, EngineError) and not error.is_fault and router.table.is_only_canary(model):
                tried = {one.worker for one in context.failed_tries}
                replicas = router.table.entries[model].model.workers
                refusing_canaries |= {one.id for one in replicas if one.spec.url in tried}
        else:
            # The request was sound, so their refusals count against them.
            for target in filter(None, map(router.table.targets.get, refusing_canaries)):
                target.refusals_total += 1
            return
        finally:
            if context.counts and exchange.begun:
                context.counts.routed[name] += 1
                router.meter.now.record_routed(name, model)


def _may_fall_back(error: CorralError) -> bool:
    return error.status >= 500 or error.status in (408, 429) or error.code == "model_not_found"


def _starting_target(router: Router, targets: list[RouteTarget], failures: Mapping[str, CorralError]) -> str | None:
    """The first whose deployment can start a replica, unless it has answered with an error or had its time."""
    held = (target.model for target in targets if target.model in router.snapshot.held_models)
    return next((one for one in held if isinstance(failures.get(one), TransportError | Unavailable | None)), None)


def _next_target(
    router: Router, api: Api, targets: list[RouteTarget], failures: Mapping[str, CorralError]
) -> str | None:
    """The first that has room, else the first that is up, to wait for it, else any that has a worker left to try."""
    entries = router.table.entries
    full = [model for model, error in failures.items() if error.status == 429]
    if router.snapshot.held_models and targets and router.table.awaits_replica(RouteRequest(targets[0].model, {})):
        router.queues.pass_over(targets[0].model)
    left = [target for target in targets if target.model in entries and target.model not in failures]
    for model, replaces in left:
        if model not in full and not any(one in full for one in replaces):
            probe = RouteRequest(model, api.request.headers)
            if entries[model].is_up(probe):
                if router.queues.can_start(probe, api.exchange.context):
                    return model
                full.append(model)
    if any(isinstance(error, Overloaded) for error in failures.values()):
        return None  # it has had its time in a queue
    waitable = (model for model in full if model not in failures)
    ready = (model for model, replaces in left if entries[model].has_ready and not any(one in full for one in replaces))
    return next(waitable, None) or next(ready, None)
