from types import SimpleNamespace

import pytest


@pytest.fixture
def add_leg(corral, grpc_engine):
    """A scripted worker of one role. `settings` are the engine's attributes."""

    def add(role, kind="tokenspeed", *, to=corral, spec=None, make=grpc_engine, **settings):
        engine = make(kind=kind, started=False)
        vars(engine).update({"role": role, "dp_size": 1, **settings})
        engine.id = to.add(engine.start().url, worker_type=role, **(spec or {}))
        return engine

    return add


@pytest.fixture
def add_pair(add_leg):
    def add(kind="tokenspeed", **settings):
        if kind == "vllm":
            settings.setdefault("launch", {"kv_connector": "NixlConnector"})
        prefill = add_leg("prefill", kind, spec={"bootstrap_port": 7001}, answer="dropped", cached_tokens=3, **settings)
        return SimpleNamespace(prefill=prefill, decode=add_leg("decode", kind, cached_tokens=9, **settings))

    return add
