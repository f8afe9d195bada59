"""Formatting for the terminal: job progress, tables, ids and times."""

import json
import re
import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any

import click
import msgspec

_SHORT_ID, _FULL_ID = 8, 36
# A waiting step's note may change every second.
_NOTE_SECS = 3.0


class JobProgress:
    """Prints a line whenever a step's status changes."""

    def __init__(self, prefix: str = "", *, to_stderr: bool = False) -> None:
        self._prefix = prefix
        self._to_stderr = to_stderr
        #: By step: its state, its status in words, and when that was printed.
        self._shown: dict[str, tuple[str, str, float]] = {}

    def show(self, job: dict[str, Any]) -> None:
        for number, step in enumerate(job["steps"], 1):
            if step["state"] in ("pending", "running"):
                continue
            status = describe_step(step)
            state, shown, shown_at = self._shown.get(step["name"], ("", "", 0.0))
            if state != step["state"] or (shown != status and time.monotonic() - shown_at > _NOTE_SECS):
                self._shown[step["name"]] = step["state"], status, time.monotonic()
                line = f"{self._prefix}[{number}/{len(job['steps'])}] {step['name']} {status}"
                click.echo(printable(line), err=self._to_stderr)


def describe_step(step: dict[str, Any]) -> str:
    detail = step["error"] or step["waiting_for"]
    return f"{step['state']}: {detail}" if detail else str(step["state"])


def warn(warning: str | None) -> None:
    if warning:
        click.echo(f"Warning: {printable(warning)}", err=True)


def follow_hint(job_id: str) -> str:
    return f"Follow it with `corral jobs get {short(job_id)} --wait`"


def short(identifier: str) -> str:
    return identifier[:_SHORT_ID]


def is_full_id(reference: str) -> bool:
    return len(reference) == _FULL_ID and reference.replace("-", "").isalnum()


def local_time(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def as_json_text(document: Any) -> str:
    return json.dumps(msgspec.to_builtins(document), indent=2)


def describe_outcomes(workers: Sequence[dict[str, Any]], *, with_done: bool) -> str:
    counts = Counter(worker["outcome"].replace("_", " ") for worker in workers)
    summary = "Workers: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    if cut := sum(worker.get("requests_cut") or 0 for worker in workers):
        summary += f". {cut} request(s) were cut"
    rows = [(w["url"], w["outcome"], w["reason"]) for w in workers if with_done or w["outcome"] != "done"]
    return f"{table([('WORKER', 'OUTCOME', 'REASON'), *rows])}\n{summary}" if rows else summary


def field_table(info: dict[str, Any]) -> str:
    return table([(name, json.dumps(one) if isinstance(one, dict | list) else one) for name, one in info.items()])


def one_line(text: str) -> str:
    """A line break or an escape sequence in somebody's text must not reach the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable(text: str) -> str:
    """For an engine's text where there is room: it keeps its lines and tabs, and loses its colours."""
    lines = re.split(r"\r*\n|\r", click.unstyle(text))
    return "\n".join("\t".join(map(one_line, line.split("\t"))) for line in lines)


def table(rows: Sequence[Sequence[Any]], widths: list[int] | None = None) -> str:
    """`widths` keeps the columns in line from one call to the next."""
    cells = [["-" if cell in (None, "") else one_line(str(cell)) for cell in row] for row in rows]
    widths = [] if widths is None else widths
    widths[:] = map(max, zip_longest(widths, (max(map(len, one)) for one in zip(*cells, strict=True)), fillvalue=0))
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
