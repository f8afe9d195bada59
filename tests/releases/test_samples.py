"""What each release stored opens whole, and its open jobs go on."""

import json
from pathlib import Path

import pytest

from tests.releases.sample import ENGINE_KEY, SECRET_KEY, restore, sample_engines, with_ports
from tests.support.corral import bearer, content, error

SAMPLES = sorted(Path(__file__).parent.glob("[0-9]*"))
# Counted by routers, or changed by a job that is still open.
LIVE_FIELDS = ("load", "circuit", "last_error")


def by_id(items, without=()):
    return {item["id"]: {name: value for name, value in item.items() if name not in without} for item in items}


def assert_kept(before, now):
    """A later version may add fields."""
    assert now.keys() == before.keys()
    assert {key: {name: now[key][name] for name in item} for key, item in before.items()} == before


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda folder: folder.name)
def test_a_releases_database_and_fleet_files_open(sample, database_url, start_corral, tiny_model, cleanup):
    engines, kind = cleanup.enter_context(sample_engines(tiny_model)), database_url.partition(":")[0]
    dump, said, fleet = (
        with_ports((sample / name).read_text(), engines) for name in (f"{kind}.sql", f"{kind}.json", "fleet.yaml")
    )
    restore(dump, database_url)
    said = json.loads(said)
    # The open jobs have been waiting for their engines since the sample was made.
    patient = ("--disable-health-check", "--worker-startup-timeout-secs", 10**10)
    corral = start_corral("--database-url", database_url, "--secret-key", SECRET_KEY, *patient)

    assert_kept(by_id(said["workers"], LIVE_FIELDS), by_id(corral.get("/workers")["workers"]))
    assert_kept(by_id(said["keys"]), by_id(corral.get("/keys")["keys"]))
    ended, still_open = ([job for job in said["jobs"] if bool(job["finished_at"]) is done] for done in (True, False))
    assert_kept(by_id(ended), by_id(map(corral.job, ended)))
    for text in (fleet, said["export"]):
        assert corral.request("PUT", "/fleet?prune=true", data=text).json()["status"] == "unchanged"

    engines["rekeyed"].api_key = ENGINE_KEY
    for engine in engines.values():
        engine.start()
    assert {job["workflow"] for job in still_open} == {"apply", "register", "update"}
    for job in still_open:
        corral.finish(job)
    corral.finish(corral.accept("POST", "/maintenance", {"action": "resume", "pool": "serviced"}))

    valid, revoked = (bearer(said["secrets"][name]) for name in ("valid", "revoked"))
    for model, engine in {"default": "keyed", "tokens": "tokens", "rekeyed": "rekeyed", "bulk": "bulk"}.items():
        assert content(corral.chat(model, valid)) == engines[engine].answer
    assert len(engines["keyed"].requests) == 1
    error(corral.chat("held", valid), 503)
    error(corral.chat("default", revoked), 401)
