"""`corral secret-key`"""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from corral.app.commands.client import Client, with_client
from corral.app.commands.errors import ApiCommand
from corral.app.commands.output import local_time, table


@click.command("secret-key", cls=ApiCommand)
@with_client
def secret_key(client: Client) -> None:
    """Show each process's secret keys, by fingerprint, and whether the fallback key can be dropped."""
    status = client.call("GET", "/secret-key")
    rows = [("PROCESS", "SECRET KEY", "FALLBACK")]
    rows += [(process["address"], process["key"], process["fallback"]) for process in status["processes"]]
    client.show(status, lambda: "\n".join([table(rows), "", *_findings(status)]))


def in_words(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{kind.replace('_', ' ')}: {count}" for kind, count in counts.items())


def _findings(status: dict[str, Any]) -> Iterator[str]:
    fallback = status["fallback"]
    if fallback is None:
        yield "The process that answered has no fallback key."
    elif not status["fallback_needed"]:
        yield f"Nothing needs the fallback key {fallback}. It can be dropped."
        # So it is after a rotation's first step too, and nothing here can tell which key is the new one.
        yield f"Keep the secret key {status['key']}. If that is still the old one, swap the two keys first."
    else:
        yield f"The fallback key {fallback} is still needed."
        if sealing := [process["address"] for process in status["processes"] if process["key"] == fallback]:
            yield f"  Processes that seal with it: {', '.join(sealing)}"
        if status["under_fallback"]:
            yield f"  Stored under it: {in_words(status['under_fallback'])}"
        if status["responses_expire_at"]:
            yield f"  The last of those responses expires at {local_time(status['responses_expire_at'])}"
    if status["unreadable"]:
        yield f"Stored under a key that the process does not have: {in_words(status['unreadable'])}"
