"""Workers as rows of a table."""

from typing import Any

from corral.app.commands.client import Client
from corral.app.commands.listing import Item, Listing
from corral.app.commands.output import local_time, short, table, warn


def _row(worker: Item) -> tuple[Any, ...]:
    status = f"{worker['status']} (quarantined)" if worker.get("quarantine") else worker["status"]
    models = ", ".join(served["id"] for served in worker["models"])
    described = (short(worker["id"]), worker["url"], status, worker["worker_type"], worker["runtime_type"], models)
    return *described, worker["load"], worker["requests_total"], _note(worker)


def _note(worker: Item) -> str:
    drain = worker.get("drain") or {"reason": worker["drain_reason"]}
    who = f"by {drain['by']} since {local_time(drain['since'])}" if drain.get("since") else None
    replica = f"replica of {worker['deployment']}" if worker.get("deployment") else None
    notes = "; ".join(filter(None, (drain["reason"], who, worker["last_error"], replica)))
    return (f"circuit {worker['circuit']}: " if worker["circuit"] != "closed" else "") + notes


_HEADINGS = ("ID", "URL", "STATUS", "ROLE", "ENGINE", "MODELS", "LOAD", "REQUESTS", "NOTE")
WORKERS = Listing("/workers", "workers", _HEADINGS, _row, busy_columns=("LOAD", "REQUESTS"))


def show_dry_run(client: Client, planned: dict[str, Any]) -> None:
    known = {worker["id"]: worker for worker in client.call("GET", "/workers")["workers"]}
    notes = {one["worker_id"]: f"is left alone, since {one['reason']}" for one in planned["skipped"]}
    selected = filter(None, map(known.get, planned["worker_ids"]))
    rows = [(one["url"], one["status"], one["load"], notes.get(one["id"])) for one in selected]
    client.show(planned, lambda: table([("URL", "STATUS", "LOAD", "NOTE"), *rows]))
    warn(planned["warning"])
    client.remark("This was a dry run: nothing has changed.")
