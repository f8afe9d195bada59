"""Replacing the secret key under running processes."""

import json
import re
import sqlite3
from contextlib import closing

from corral.domain.specs import WorkerSpec
from corral.fleet import key_rotation
from corral.store import key_holders, sealed_values, tables, workers
from corral.store.backends import open_url
from corral.store.database import Database
from corral.store.key_holders import KeyHolder
from corral.store.responses import StoredResponses
from corral.store.sealing import Sealer
from tests.support.corral import ADMIN_KEY, MODEL, NO_CHECKS, bearer
from tests.support.http_engine import answering
from tests.support.ports import HeldPort
from tests.support.visitor import Visitor
from tests.support.waiting import wait_for

OLD, NEW = "the old secret", "the new secret"


def keys(secret, fallback=None):
    return {"CORRAL_SECRET_KEY": secret} | ({"CORRAL_FALLBACK_SECRET_KEY": fallback} if fallback else {})


def sealed_texts(corral):
    """Wherever they are, so that a new place for one cannot be forgotten."""
    with closing(sqlite3.connect(corral.data_dir / "corral.db")) as connection:
        dump = "\n".join(line for line in connection.iterdump() if not line.startswith('INSERT INTO "sessions"'))
    return re.findall(r"gAAAAA[\w=-]{60,}", dump)


def test_one_restart_moves_every_kind_of_secret(
    start_corral, http_engine, receiver, in_background, monkeypatch, cleanup
):
    port = cleanup.enter_context(closing(HeldPort()))  # a session's cookie is named after it

    def start(*flags, **variables):
        env = {"CORRAL_ADMIN_KEY": ADMIN_KEY, **variables}
        corral = start_corral(*NO_CHECKS, "--port", port.port, *flags, env=env)
        corral.headers = bearer(ADMIN_KEY)
        return corral

    engine, applied = http_engine(api_key="first"), http_engine(models=["applied"], api_key="applied")
    monkeypatch.setenv("HOOK", receiver.hook)
    monkeypatch.setenv("ENGINE_KEY", "applied")
    corral = start()
    worker_id = corral.add(engine.url, api_key="first")
    corral.ok("PUT", "/notifications/pager", {"url_env": "HOOK", "events": "key.created"})
    cookies = Visitor(corral).sign_in(ADMIN_KEY).cookies
    corral.terminate()

    # With no job runner, the update stays staged and the apply keeps its work list.
    corral = start("--only", "api")
    update = corral.accept("PATCH", f"/workers/{worker_id}", {"api_key": "second"})
    pool = {"workers": [{"url": applied.url, "api_key_env": "ENGINE_KEY"}]}
    in_background(corral.request, "PUT", "/fleet", {"pools": {"more": pool}})  # the answer waits for a job runner
    [apply] = wait_for(lambda: corral.get("/jobs?workflow=apply&state=queued")["jobs"])
    corral.kill()
    for name in ("HOOK", "ENGINE_KEY"):
        monkeypatch.delenv(name)

    old = (corral.data_dir / "secret.key").read_text().strip()
    (corral.data_dir / "secret.key").unlink()
    lost = start("--only", "api")
    kinds = ("engine_keys", "staged_engine_keys", "hook_secrets", "engine_keys_in_jobs")
    assert lost.get("/secret-key")["unreadable"] == dict.fromkeys(kinds, 1)
    lost.terminate()

    corral = start("--only", "api", CORRAL_FALLBACK_SECRET_KEY=old)
    assert corral.worker(worker_id)["status"] == "ready"
    wait_for(lambda: not corral.get("/secret-key")["fallback_needed"])
    said = corral.cli("secret-key", env={"CORRAL_ADMIN_KEY": ADMIN_KEY}).stdout
    new = Sealer((corral.data_dir / "secret.key").read_text().strip())
    assert "It can be dropped" in said and f"Keep the secret key {new.key.fingerprint}" in said
    assert sorted(map(new.unseal, sealed_texts(corral))) == ["applied", "first", receiver.hook, "second"]
    assert old not in corral.output + json.dumps([corral.get("/secret-key"), corral.get("/events")])
    corral.terminate()

    engine.api_key = "second"
    corral = start()
    corral.finish(update)
    corral.finish(apply)
    assert corral.chat().ok and corral.chat("applied").ok
    visitor = Visitor(corral)
    visitor.cookies.update(cookies)
    assert engine.authority in visitor.get("/ui/workers").text
    corral.make_key("any", "viewer")
    receiver.wait_bodies(1)


def test_processes_restart_one_by_one_and_each_reads_what_the_others_write(start_corral, http_engine, postgres):
    flags, engine = ("--database-url", postgres.new_database(), *NO_CHECKS), http_engine(api_key="key")
    pair = [start_corral(*flags, folder=name, env=keys(OLD)) for name in "ab"]
    pair[0].add(engine.url, api_key="key")
    wait_for(lambda: pair[1].chat().ok)
    stored = []

    def restart(index, *secrets):
        assert pair[index].terminate() == 0
        pair[index] = start_corral(*flags, folder="ab"[index], env=keys(*secrets))
        stored.extend(one.ok("POST", "/v1/responses", {"model": MODEL, "input": "Hi"})["id"] for one in pair)
        for corral in pair:
            assert all(corral.request("GET", f"/v1/responses/{one}").ok for one in stored)
            assert corral.chat().ok and "does not have" not in corral.output

    engine.routes["/v1/responses"] = answering(404)
    restart(0, OLD, NEW)
    restart(1, OLD, NEW)
    restart(0, NEW, OLD)
    assert pair[0].get("/secret-key")["under_fallback"] == {"engine_keys": 1, "responses": 5}
    assert f"Processes that seal with it: 127.0.0.1:{pair[1].port}" in pair[0].cli("secret-key").stdout
    restart(1, NEW, OLD)
    wait_for(lambda: pair[0].get("/secret-key")["under_fallback"] == {"responses": 5})
    status = pair[0].get("/secret-key")
    assert status["fallback_needed"] and status["responses_expire_at"]

    for old_response in (*stored[:4], stored[5]):
        pair[0].ok("DELETE", f"/v1/responses/{old_response}")
        stored.remove(old_response)
    assert not pair[0].get("/secret-key")["fallback_needed"]
    restart(0, NEW)

    stray = start_corral(*flags, "--only", "api", folder="c", env=keys(OLD))
    assert "which this process does not have" in stray.output


async def test_nothing_is_resealed_while_a_process_seals_with_the_old_key(database_url, database, cleanup):
    await database.write(workers.insert, WorkerSpec("http://127.0.0.1:1"), "key", "api")
    rotated = cleanup.enter_context(closing(Database(open_url(database_url), Sealer(NEW, "secret"))))
    rotation = key_rotation.KeyRotation(rotated, "new", "here")
    await database.write(key_holders.renew, KeyHolder("old", "there", database.sealer.key.fingerprint, None))
    await rotation.tick()
    assert await database.read(sealed_values.count) == ({}, {})

    # It crashes, and its lease runs out.
    await database.write(lambda tx: tx.execute(tables.leases.update().values(lease_until=0)))
    await rotation.tick()
    status = await rotated.read(key_rotation.status)
    assert ([process.id for process in status.processes], status.fallback_needed) == (["new"], False)
    assert await database.read(sealed_values.count) == ({}, {"engine_keys": 1})


async def test_a_response_from_before_fingerprints_is_found_and_keeps_the_old_key_needed(
    database_url, database, cleanup
):
    assert await StoredResponses(database, 60, 1 << 20).save("caller", "id", b"content")
    released_name = Sealer("secret").key.derive("response name", "caller", "id").hex()
    await database.write(lambda tx: tx.execute(tables.responses.update().values(hash=released_name)))
    rotated = cleanup.enter_context(closing(Database(open_url(database_url), Sealer(NEW, "secret"))))
    for reader in (database, rotated):
        assert await StoredResponses(reader, 60, 1 << 20).load("caller", "id") == b"content"
    assert (await rotated.read(key_rotation.status)).under_fallback == {"responses": 1}
    await database.write(lambda tx: tx.execute(tables.responses.update().values(expires_at=0)))
    assert not (await rotated.read(key_rotation.status)).fallback_needed


def test_no_sealed_column_is_unknown_to_the_rotation():
    sealed = {str(column) for table in tables.metadata.tables.values() for column in table.c if "sealed" in column.name}
    assert sealed == {"workers.sealed_key", "secrets.sealed", "responses.sealed", "sessions.sealed_key"}
