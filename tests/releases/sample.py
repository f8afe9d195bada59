"""What a release stored, kept as SQL text in a folder named for its last migration.

To add a release's sample, run this with that release's `corral` program:

    python -m tests.releases.sample PROGRAM tests/releases/0005

The dumps differ from what it wrote in one way: the engines' ports are replaced by names, for a test to fill in.
"""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psycopg

from tests.support.corral import MODEL, Corral
from tests.support.grpc_engine import GrpcEngine
from tests.support.http_engine import HttpEngine
from tests.support.servers import Postgres
from tests.support.tiny_model import write_tiny_model
from tests.support.waiting import wait_for

SECRET_KEY, ENGINE_KEY = "sample-secret", "engine-key"
FLEET = f"""\
x-zone: &zone {{zone: a}}
pools:
  chat:
    workers:
      - {{url: "http://127.0.0.1:PORT_keyed", api_key_env: ENGINE_KEY, labels: *zone, priority: 60}}
      - http://127.0.0.1:PORT_late
  tokens:
    workers: ["grpc://127.0.0.1:PORT_tokens"]
models:
  {MODEL}: {{aliases: [default], policy: round_robin}}
"""


@contextmanager
def sample_engines(tiny_model):
    """By name. They are not started."""
    engines = {name: HttpEngine(models=[name]) for name in ("pruned", "bulk", "held", "rekeyed")}
    engines |= {"keyed": HttpEngine(api_key=ENGINE_KEY), "late": HttpEngine()}
    engines["tokens"] = GrpcEngine(tiny_model, "tokens")
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(engine)) for name, engine in engines.items()}


def with_ports(text, engines):
    return re.sub(r"PORT_([a-z]+)", lambda found: str(engines[found[1]].port), text)


def restore(dump, database_url):
    if database_url.startswith("sqlite"):
        with closing(sqlite3.connect(database_url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(dump)
    else:
        with psycopg.connect(database_url) as connection:
            connection.execute(dump)


def _use(corral, engines):
    """Leaves a worker in each lasting state, and open jobs. Gives what the release said of them."""
    for name, engine in engines.items():
        if name != "late":
            engine.start()
    corral.finish(corral.accept("PUT", "/fleet", {"pools": {"old": {"workers": [engines["pruned"].url]}}}))
    corral.add(engines["bulk"].url, pool="serviced")
    corral.finish(corral.accept("POST", "/maintenance", {"action": "drain", "pool": "serviced", "reason": "upgrade"}))
    corral.finish(corral.drain(corral.add(engines["held"].url, pool="serviced"), reason="do not resume"))
    rekeyed = corral.add(engines["rekeyed"].url)
    engines["rekeyed"].stop()
    corral.accept("PATCH", f"/workers/{rekeyed}", {"api_key": ENGINE_KEY})
    assert corral.request("PUT", "/fleet?prune=true", data=with_ports(FLEET, engines)).status_code == 202
    wait_for(lambda: {"default", "tokens"} <= set(corral.model_names()))
    wait_for(lambda: corral.get("/jobs?workflow=remove&state=succeeded")["total"])
    keys = {name: corral.make_key(name, "inference") for name in ("valid", "revoked")}
    assert corral.request("DELETE", f"/keys/{keys['revoked']['id']}").ok
    said = {name: corral.get(f"/{name}")[name] for name in ("workers", "jobs", "keys")}
    return said | {"secrets": {name: key["key"] for name, key in keys.items()}}


def _dump(database_url):
    if database_url.startswith("sqlite"):
        with closing(sqlite3.connect(database_url.removeprefix("sqlite:///"))) as connection:
            return "\n".join(connection.iterdump()) + "\n"
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", database_url], text=True)
    # Without comments, and the commands that only psql knows.
    return re.sub(r"^(--|\\).*\n|^\n", "", dump, flags=re.MULTILINE)


def main(program, folder):
    folder.mkdir(exist_ok=True)
    (folder / "fleet.yaml").write_text(FLEET)
    with tempfile.TemporaryDirectory() as scratch, closing(Postgres()) as postgres:
        (model := Path(scratch) / "model").mkdir()
        tiny_model = write_tiny_model(model)
        for kind, url in {"sqlite": f"sqlite:///{scratch}/corral.db", "postgresql": postgres.new_database()}.items():
            with sample_engines(tiny_model) as engines:
                flags = ("--database-url", url, "--secret-key", SECRET_KEY, "--disable-health-check")
                corral = Corral(Path(scratch) / kind, *flags, env={"ENGINE_KEY": ENGINE_KEY}, program=[program])
                said = _use(corral, engines)
                said["export"] = subprocess.check_output([program, "export", "--server", corral.url], text=True)
                assert corral.terminate() == 0
                for suffix, text in {"sql": _dump(url), "json": json.dumps(said) + "\n"}.items():
                    for name, engine in engines.items():
                        text = text.replace(engine.authority, f"127.0.0.1:PORT_{name}")
                    (folder / f"{kind}.{suffix}").write_text(text)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
