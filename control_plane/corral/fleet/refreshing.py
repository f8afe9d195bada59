"""Following an engine whose description no longer matches what is routed. The prober and routers both notice it."""

from msgspec.structs import replace

from corral.domain.engine_reports import EngineInfo
from corral.domain.workers import Worker, serve_models
from corral.fleet import commands
from corral.store.database import Transaction

_ENGINE_FACTS = ("version", "device", "kernels", "handoff", "pixels")


def is_current(worker: Worker, info: EngineInfo) -> bool:
    """Whether what is routed is what the spec and the engine's description call for."""
    facts = worker.facts
    assert facts
    routed = tuple(replace(model, tokenizer_hash=None) for model in worker.models)
    wanted = serve_models(worker.spec, info.models, facts.bindings)
    is_same_engine = all(getattr(facts, name) == getattr(info, name) for name in _ENGINE_FACTS)
    return bool(routed) and routed == wanted and is_same_engine


def follow(tx: Transaction, worker: Worker, info: EngineInfo, retry_secs: float) -> None:
    """Start a refresh. The worker goes on serving meanwhile if it still has one of its models."""
    assert worker.facts
    served = serve_models(worker.spec, info.models, worker.facts.bindings)
    kept = {model.engine_name for model in served} & {model.engine_name for model in worker.models}
    commands.refresh(tx, worker, retry_secs, keep_serving=bool(kept))
