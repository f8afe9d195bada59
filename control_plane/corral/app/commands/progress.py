"""A job's progress, as lines on a terminal."""

from typing import Any

import click


class JobProgress:
    """Prints each step's news once."""

    def __init__(self, prefix: str = "", *, to_stderr: bool = False) -> None:
        self._prefix = prefix
        self._to_stderr = to_stderr
        self._shown: dict[str, str] = {}

    def show(self, job: dict[str, Any]) -> None:
        for number, step in enumerate(job["steps"], 1):
            if step["state"] in ("pending", "running"):
                continue
            news = describe_step(step)
            if self._shown.get(step["name"]) != news:
                self._shown[step["name"]] = news
                click.echo(f"{self._prefix}[{number}/{len(job['steps'])}] {step['name']} {news}", err=self._to_stderr)


def describe_step(step: dict[str, Any]) -> str:
    detail = step["error"] or step["waiting_for"]
    return f"{step['state']}: {detail}" if detail else str(step["state"])
