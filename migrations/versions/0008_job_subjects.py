"""Jobs get a subject of any kind and their own definition. Causes that were stored only as prose get codes."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_JOB_ERRORS = {
    "superseded": "state = 'cancelled' AND error LIKE 'superseded by a later %'",
    "subject_removed": "state = 'cancelled' AND error = 'the worker was removed'",
    "cancelled": "state = 'cancelled'",
    "router_silent": "workflow IN ('drain', 'remove') AND error LIKE '%has gone silent%'",
    "step_failed": "state = 'failed'",
}
_DRAIN_CAUSES = {"its pod is terminating or gone": "pod_gone", "a new pod has its address": "pod_replaced"}


def upgrade() -> None:
    op.add_column("jobs", sa.Column("subject_kind", sa.Text))
    op.add_column("jobs", sa.Column("definition", sa.Text, nullable=False, server_default="{}"))
    op.add_column("jobs", sa.Column("error_code", sa.Text))
    op.add_column("discovery_problems", sa.Column("code", sa.Text))
    op.execute("UPDATE jobs SET subject_kind = 'worker' WHERE worker_id IS NOT NULL")
    op.drop_index("one_running_job_per_worker", "jobs")
    running: dict[str, Any] = dict.fromkeys(("sqlite_where", "postgresql_where"), sa.text("state = 'running'"))
    op.create_index("one_running_job_per_subject", "jobs", ["subject_kind", "worker_id"], unique=True, **running)

    for name, (description, steps) in _definitions().items():
        text = json.dumps({"description": description, "steps": steps})
        _run("UPDATE jobs SET definition = :text WHERE workflow = :name", text=text, name=name)
    for code, condition in _JOB_ERRORS.items():
        _run(f"UPDATE jobs SET error_code = :code WHERE error_code IS NULL AND {condition}", code=code)
    note = '"note":"one last look: '
    noted = "UPDATE jobs SET steps = replace(steps, :old, :new) WHERE finished_at IS NULL"
    _run(noted, old=note, new=f'"code":"second_look",{note}')
    for reason, cause in _DRAIN_CAUSES.items():
        for row in _run("SELECT id, drain_owner FROM workers WHERE drain_reason = :reason", reason=reason).all():
            text = json.dumps(json.loads(row.drain_owner or '{"actor": "system"}') | {"cause": cause})
            _run("UPDATE workers SET drain_owner = :text WHERE id = :id", text=text, id=row.id)


def _run(statement: str, **parameters: str) -> sa.CursorResult[Any]:
    return op.get_bind().execute(sa.text(statement), parameters)


def _definitions() -> dict[str, tuple[str, list[dict[str, Any]]]]:
    """As they were when these jobs began. Later versions must not change them."""

    def chain(*names: str) -> list[dict[str, Any]]:
        return [{"name": name, "after": names[:index][-1:]} for index, name in enumerate(names)]

    def probing(**when: bool) -> list[dict[str, Any]]:
        retried, described = {"when": when, "retries": 2}, ["probe_model_info"]
        return [
            {"name": "detect_connection", "when": when, "timeout_secs": 300},
            {"name": "detect_backend", "after": ["detect_connection"], **retried, "timeout_secs": 30},
            {"name": "probe_model_info", "after": ["detect_backend"], **retried, "timeout_secs": 30},
            {"name": "expand_ranks", "after": described, **retried, "on_failure": "continue"},
            {"name": "load_tokenizer", "after": described, **retried, "timeout_secs": 300},
            {"name": "apply_policies", "after": described},
            {"name": "activate", "after": ["expand_ranks", "load_tokenizer", "apply_policies"], "when": when},
        ]

    removing = chain("await_requests", "cut_requests", "confirm_drained", "delete_worker")
    removing[1]["when"] = {"force": True}
    applying = chain("apply_model_settings", "expand_workers", "await_first_tries", "prune_workers", "await_children")
    return {
        "register": ("Find out what a new worker serves, and route to it.", probing()),
        "update": ("Apply a changed spec, probing again if the change calls for it.", probing(probe=True)),
        "resume": ("Probe a worker afresh, and put it back in service.", probing()),
        "refresh": ("Follow an engine whose models or version have changed.", probing()),
        "drain": ("Prove that a worker has no request left.", removing[:-1]),
        "remove": ("Drain a worker, then forget it.", removing),
        "add": ("Register several workers.", chain("await_children")),
        "apply": ("Make the fleet match a file, or the flags.", applying),
        "maintain": ("Drain or resume the selected workers, a few at a time.", chain("take_turns", "await_children")),
    }
