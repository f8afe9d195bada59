"""The CLI's REST client, and the options that its commands share."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from functools import wraps
from http.client import HTTPException
from typing import Any
from urllib.parse import urlencode, urlsplit

import click

from corral.app.commands.output import JobProgress, short
from corral.app.options import option
from corral.app.settings import DEFAULT_PORT
from corral.domain.address import is_loopback
from corral.domain.jobs import OPEN_STATES

_TIMEOUT_SECS = 30
_POLL_SECS = 0.1
# Jobs survive a server restart, so --wait tolerates an outage of this length.
_OUTAGE_SECS = 30

wait_option = click.option("--wait", is_flag=True, help="Show the job's progress, and fail if it fails.")


class ServerUnreachable(click.ClickException):
    pass


class Client:
    def __init__(self, server: str, admin_key: str | None, as_json: bool) -> None:
        self.as_json = as_json
        self._server = (server if "://" in server else f"http://{server}").rstrip("/")
        self._headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}

    def call(
        self, method: str, path: str, body: Any = None, content_type: str = "application/json", **query: Any
    ) -> Any:
        given = {name: value for name, value in query.items() if value is not None}
        url = self._server + path + (f"?{urlencode(given)}" if given else "")
        data = None if body is None else json.dumps(body).encode()
        try:
            proxies: dict[str, str] | None = {} if is_loopback(urlsplit(url).hostname or "") else None
            opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
            request = urllib.request.Request(url, data, {"Content-Type": content_type, **self._headers}, method=method)
            with opener.open(request, timeout=_TIMEOUT_SECS) as response:
                return None if response.status == 204 else json.load(response)
        except urllib.error.HTTPError as error:
            raise click.ClickException(self._explain(error)) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise ServerUnreachable(f"Cannot reach Corral at {self._server}: {cause}. Is --server right?") from None
        except ValueError as error:
            raise click.ClickException(f"{self._server} is not a Corral server's URL: {error}") from None

    def show(self, document: Any, as_text: Callable[[], str]) -> None:
        click.echo(json.dumps(document, indent=2) if self.as_json else as_text())

    def remark(self, text: str) -> None:
        click.echo(text, err=self.as_json)

    def wait(self, job_id: str, *, show_failed: bool = True) -> dict[str, Any]:
        """Poll the job until it ends. Raises unless it succeeded."""
        progress = JobProgress(to_stderr=True)
        answered_at = time.monotonic()
        while True:
            try:
                job: dict[str, Any] = self.call("GET", f"/jobs/{job_id}")
                answered_at = time.monotonic()
                progress.show(job)
                if job["state"] not in OPEN_STATES:
                    break
            except ServerUnreachable:
                if time.monotonic() - answered_at > _OUTAGE_SECS:
                    raise
            time.sleep(_POLL_SECS)
        if job["state"] != "succeeded":
            if self.as_json and show_failed:
                click.echo(json.dumps(job, indent=2))
            raise click.ClickException(f"Job {short(job_id)} {job['state']}: {job['error']}")
        return job

    def _explain(self, error: urllib.error.HTTPError) -> str:
        if error.code == 401 and not self._headers:
            return "The server needs a key: set CORRAL_ADMIN_KEY to it"
        try:
            message = str(json.load(error)["error"]["message"])
            return f"Check CORRAL_ADMIN_KEY. The server says: {message}" if error.code == 401 else message
        except (ValueError, KeyError, TypeError):
            return f"{self._server} answered {error.code} {error.reason}. Is it a Corral server?"


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the connection options, and a Client as its first argument."""

    @option("server", default=f"http://127.0.0.1:{DEFAULT_PORT}", metavar="URL", help="The control plane's URL.")
    @option("admin_key", help="An admin key, or a viewer key, if it needs one.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @wraps(command)
    def connected(server: str, admin_key: str | None, as_json: bool, **arguments: Any) -> None:
        command(Client(server, admin_key, as_json), **arguments)

    return connected


class ListingGroup(click.Group):
    """A group whose `list` command runs when none is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        names_command = any(argument in self.commands for argument in args)
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names and not names_command):
            args = ["list", *args]
        elif args[0].startswith("-") and names_command:
            # Options typed ahead of the command's name belong to the command.
            at = next(index for index, argument in enumerate(args) if argument in self.commands)
            args = [args[at], *args[:at], *args[at + 1 :]]
        return super().parse_args(ctx, args)


def only_match(ids: list[str], reference: str, kind: str) -> str:
    if len(ids) != 1:
        problem = f"{len(ids)} {kind}s match" if ids else f"No {kind} matches"
        raise click.ClickException(f"{problem} {reference!r}; `corral {kind}s list` shows them")
    return ids[0]
