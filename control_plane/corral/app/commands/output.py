"""Formatting for the terminal: job progress, tables, ids and times."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click

_SHORT_ID = 8


class JobProgress:
    """Prints a line whenever a step's status changes."""

    def __init__(self, prefix: str = "", *, to_stderr: bool = False) -> None:
        self._prefix = prefix
        self._to_stderr = to_stderr
        self._shown: dict[str, str] = {}

    def show(self, job: dict[str, Any]) -> None:
        for number, step in enumerate(job["steps"], 1):
            if step["state"] in ("pending", "running"):
                continue
            status = describe_step(step)
            if self._shown.get(step["name"]) != status:
                self._shown[step["name"]] = status
                click.echo(f"{self._prefix}[{number}/{len(job['steps'])}] {step['name']} {status}", err=self._to_stderr)


def describe_step(step: dict[str, Any]) -> str:
    detail = step["error"] or step["waiting_for"]
    return f"{step['state']}: {detail}" if detail else str(step["state"])


def warn(warning: str | None) -> None:
    if warning:
        click.echo(f"Warning: {warning}", err=True)


def follow_hint(job_id: str) -> str:
    return f"Follow it with `corral jobs get {short(job_id)} --wait`"


def short(identifier: str) -> str:
    return identifier[:_SHORT_ID]


def local_time(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [["-" if cell in (None, "") else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
