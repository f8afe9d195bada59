"""An apply removes a worker, or moves an alias, only once its replacement serves."""

import json

import pytest

from tests.fleet.test_apply import apply, fleet, statuses
from tests.support.corral import MODEL, content, routed_to, steps
from tests.support.traffic import traffic
from tests.support.waiting import wait_for


def prune(corral, document):
    return corral.accept("PUT", "/fleet?prune=true", document)


def wait_until_held(corral, applied, awaited, step="prune_workers"):
    wait_for(lambda: awaited.url in (steps(corral.job(applied))[step]["waiting_for"] or ""))


@pytest.mark.parametrize("pool", ["chat", "renamed"])
def test_old_workers_serve_until_all_their_late_replacements_do(corral, http_engine, pool):
    old, new = [http_engine() for _ in range(2)], [http_engine(started=False) for _ in range(2)]
    apply(corral, fleet(*(engine.url for engine in old)))
    with traffic(corral, old[0].answer) as more_requests:
        applied = prune(corral, {"pools": {pool: {"workers": [engine.url for engine in new]}}})
        for engine in new:
            wait_until_held(corral, applied, engine)
            more_requests()
            assert [statuses(corral)[one.url] for one in old] == ["ready"] * 2
            engine.start()
            wait_for(lambda engine=engine: statuses(corral)[engine.url] == "ready")
        corral.finish(applied)
        more_requests()
    assert statuses(corral) == {engine.url: "ready" for engine in new}


def test_if_the_replacement_never_serves_the_old_worker_stays_unless_that_is_overridden(corral, http_engine, tmp_path):
    old, locked = http_engine(), http_engine(api_key="key")
    apply(corral, fleet(old.url))
    for _ in range(2):
        assert locked.url in corral.finish(prune(corral, fleet(locked.url)), "failed")["error"]
        assert statuses(corral) == {old.url: "ready", locked.url: "failed"}

    (file := tmp_path / "fleet.json").write_text(json.dumps(fleet(locked.url)))
    assert corral.cli("apply", file, "--prune", "--allow-outage", "--wait").returncode == 1, "nothing serves"
    assert statuses(corral) == {locked.url: "failed"}


def test_a_retry_finishes_the_replacement(corral, http_engine):
    old, new = http_engine(), http_engine(api_key="key")
    apply(corral, fleet(old.url))
    job = corral.finish(prune(corral, fleet(new.url)), "failed")
    new.api_key = None
    corral.finish(corral.accept("POST", f"/jobs/{job['id']}/retry"))
    assert statuses(corral) == {new.url: "ready"}


def test_a_replacement_that_an_earlier_apply_added_is_waited_for(corral, http_engine):
    old, new = http_engine(), http_engine(started=False)
    apply(corral, fleet(old.url))
    corral.accept("PUT", "/fleet", fleet(new.url))
    wait_until_held(corral, applied := prune(corral, fleet(new.url)), new)
    new.start()
    corral.finish(applied)


def test_a_replacement_with_another_model_is_a_mistake_unless_the_file_names_that_model(corral, http_engine):
    old, new = http_engine(), http_engine(models=["other"])
    apply(corral, fleet(old.url))
    for _ in range(2):
        corral.finish(prune(corral, fleet(new.url)), "failed")
        assert content(corral.chat()) == old.answer
    corral.finish(prune(corral, fleet({"url": new.url, "models": [{"id": "other"}]})))
    assert statuses(corral) == {new.url: "ready"}


def test_each_model_waits_for_its_own_replacements(corral, http_engine):
    old, new = http_engine(), http_engine(started=False)
    old_other, new_other = (http_engine(models=["other"]) for _ in range(2))

    def pools(chat, other):
        return {"pools": {"chat": {"workers": [chat.url]}, "other": {"workers": [other.url]}}}

    apply(corral, pools(old, old_other))
    prune(corral, pools(new, new_other))
    wait_for(lambda: statuses(corral) == {old.url: "ready", new.url: "pending", new_other.url: "ready"})


@pytest.mark.parametrize("before", ["workers", "decode"])
def test_every_role_must_have_its_replacement(corral, grpc_engine, before):
    old, prefill, decode = (grpc_engine(started=False) for _ in range(3))
    old.role, prefill.role, decode.role = "regular" if before == "workers" else "decode", "prefill", "decode"
    team = {"prefill": [prefill.start().url], "decode": [decode.url]}
    first = {"workers": [old.start().url]} if before == "workers" else team | {"decode": [old.start().url]}
    apply(corral, {"pools": {"chat": first}})
    wait_until_held(corral, applied := prune(corral, {"pools": {"chat": team}}), decode)
    assert routed_to(corral.chat()) == old.url
    decode.start()
    corral.finish(applied)
    assert routed_to(corral.chat()) == decode.url


def test_an_alias_moves_once_its_new_model_is_served(corral, http_engine):
    old, new = http_engine(), http_engine(models=["next"], started=False)
    apply(corral, fleet(old.url, **{MODEL: {"aliases": ["default"]}}))
    applied = prune(corral, fleet(new.url, next={"aliases": ["default"]}))
    wait_until_held(corral, applied, new, "await_first_tries")
    assert routed_to(corral.chat("default")) == old.url
    new.start()
    corral.finish(applied)
    assert routed_to(corral.chat("default")) == new.url
    assert statuses(corral) == {new.url: "ready"}


def test_a_replacement_in_another_pool_is_waited_for_and_missed(corral, http_engine):
    old, new = http_engine(), http_engine(started=False)
    apply(corral, fleet(old.url))
    green = {"pools": {"green": {"workers": [new.url]}}}
    corral.accept("PUT", "/fleet", green)
    wait_until_held(corral, applied := prune(corral, green), new)
    corral.accept("DELETE", f"/workers/{corral.get('/workers?pool=green')['workers'][0]['id']}")
    corral.finish(applied, "failed")
    assert content(corral.chat()) == old.answer


@pytest.mark.parametrize("case", ["a renamed pool", "two applies", "both models have settings"])
def test_other_ways_to_get_the_wrong_model(corral, http_engine, case):
    old, new = http_engine(), http_engine(models=["other"])
    apply(corral, fleet(old.url))
    document = {"pools": {"green" if case == "a renamed pool" else "chat": {"workers": [new.url]}}}
    if case == "two applies":
        apply(corral, document)
    elif case == "both models have settings":
        document["models"] = {name: {"policy": "random"} for name in (MODEL, "other")}
    corral.finish(prune(corral, document), "failed")
    assert content(corral.chat()) == old.answer


def test_a_model_is_retired_beside_an_old_failed_worker_and_a_growing_pool(corral, http_engine):
    retired, locked, other, more = http_engine(), http_engine(api_key="key"), *(http_engine(models=["b"]) for _ in "ab")
    corral.finish(corral.accept("PUT", "/fleet", fleet(locked.url)), "failed")
    apply(corral, fleet(locked.url, retired.url, other.url))
    corral.finish(prune(corral, fleet(locked.url, other.url, more.url)))
    assert retired.url not in statuses(corral)


def test_an_alias_waits_for_a_new_worker_whose_spec_has_it(corral, http_engine):
    old, new = http_engine(), http_engine(models=["next"], started=False)
    apply(corral, fleet(old.url, **{MODEL: {"aliases": ["default"]}}))
    applied = prune(corral, fleet({"url": new.url, "models": [{"id": "next", "aliases": ["default"]}]}))
    wait_until_held(corral, applied, new, "await_first_tries")
    assert routed_to(corral.chat("default")) == old.url
    new.start()
    corral.finish(applied)
    assert routed_to(corral.chat("default")) == new.url


def test_flags_may_change_the_model(start_corral, http_engine):
    old, new = http_engine(), http_engine(models=["other"])
    first = start_corral("--worker-urls", old.url)
    wait_for(first.model_names)
    first.terminate()
    second = start_corral("--worker-urls", new.url)
    wait_for(lambda: statuses(second) == {new.url: "ready"})
