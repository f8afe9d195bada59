"""The CLI's REST client, and the options that its commands share."""

import json
import math
import os
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from functools import wraps
from http.client import HTTPException
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import click
from click.core import ParameterSource

from corral.app.commands import config
from corral.app.commands.errors import ApiCommand, CommandError
from corral.app.commands.output import JobProgress, as_json_text, describe_outcomes, short
from corral.app.options import FiniteFloat, option
from corral.app.settings import DEFAULT_PORT
from corral.domain.address import is_loopback
from corral.domain.errors import StartupError
from corral.domain.jobs import OPEN_STATES

Command = Callable[..., None]

_TIMEOUT_SECS = 30
_POLL_SECS = 0.1
_MAX_POLL_SECS = 2.0
# Jobs survive a server restart, so --wait and --watch tolerate an outage of this length.
_OUTAGE_SECS = 30
_OUTAGE_CODES = ("server_unreachable", "database_unavailable", "bad_gateway")


class Client:
    def __init__(self, server: str, admin_key: str | None, as_json: bool, ca_cert_path: str | None = None) -> None:
        self.as_json = as_json
        #: When, by the monotonic clock, `wait` gives up.
        self.deadline = math.inf
        self._server = (server if "://" in server else f"http://{server}").rstrip("/")
        self._headers = _authorization(admin_key)
        self._tls = _trusting(ca_cert_path) if ca_cert_path else None

    def call(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None, **query: Any
    ) -> Any:
        return self._send(method, path, body, headers, query, json.load)

    def download(self, path: str, **query: Any) -> bytes:
        return bytes(self._send("GET", path, None, None, query, lambda response: response.read()))

    def _send(
        self,
        method: str,
        path: str,
        body: Any,
        headers: Mapping[str, str] | None,
        query: Mapping[str, Any],
        read: Callable[[Any], Any],
    ) -> Any:
        given = urlencode(without_nulls(query), doseq=True, errors="replace")
        url = self._server + path + (f"?{given}" if given else "")
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self._headers, **(headers or {})}
        try:
            # Reading the port checks it. The resolver would wrap one that is too large around to another.
            host, _ = (parts := urlsplit(url)).hostname, parts.port
            proxies: dict[str, str] | None = {} if is_loopback(host or "") else None
            handlers = urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=self._tls)
            request = urllib.request.Request(url, data, headers, method=method)
            with urllib.request.build_opener(*handlers).open(request, timeout=_TIMEOUT_SECS) as response:
                return None if response.status == 204 else read(response)
        except urllib.error.HTTPError as error:
            raise self._refusal(error) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            message = f"Cannot reach Corral at {self._server}: {_with_advice(cause)}"
            raise CommandError(message, "server_unreachable") from None
        except ValueError as error:
            raise CommandError(f"{self._server} is not a Corral server's URL: {error}", "not_corral") from None

    def poll(self, path: str, **query: Any) -> Any:
        """A GET that is repeated through a short outage."""
        give_up_at = min(time.monotonic() + _OUTAGE_SECS, self.deadline)
        while True:
            try:
                return self.call("GET", path, **query)
            except CommandError as error:
                if error.code not in _OUTAGE_CODES or time.monotonic() > give_up_at:
                    raise
            time.sleep(_POLL_SECS)

    def show(self, document: Any, as_text: Callable[[], str]) -> None:
        click.echo(as_json_text(document) if self.as_json else as_text())

    def remark(self, text: str) -> None:
        click.echo(text, err=self.as_json)

    def wait(self, job_id: str, as_result: Callable[[dict[str, Any]], Any] = lambda job: job) -> dict[str, Any]:
        """Poll the job until it ends. Unless it succeeded, raises an error that --json prints `as_result`."""
        progress = JobProgress(to_stderr=True)
        while True:
            asked_at = time.monotonic()
            job: dict[str, Any] = self.poll(f"/jobs/{job_id}")
            progress.show(job)
            if job["state"] not in OPEN_STATES or time.monotonic() >= self.deadline:
                break
            # A job over thousands of workers is slow to list, and is asked for less often.
            time.sleep(max(_POLL_SECS, min(time.monotonic() - asked_at, _MAX_POLL_SECS)))
        if job.get("workers"):
            click.echo(describe_outcomes(job["workers"], with_done=False), err=True)
        if job["state"] in OPEN_STATES:
            message = f"Job {short(job_id)} is still {job['state']} at the end of the wait. It goes on"
            raise CommandError(message, "wait_timeout", document=as_result(job))
        if job["state"] != "succeeded":
            message = f"Job {short(job_id)} {job['state']}: {job['error']}"
            raise CommandError(message, job.get("error_code") or "job_failed", document=as_result(job))
        return job

    def _refusal(self, error: urllib.error.HTTPError) -> CommandError:
        try:
            document = json.load(error)
            message, code = str(document["error"]["message"]), str(document["error"]["code"])
        except (ValueError, KeyError, TypeError):
            message = f"{self._server} answered {error.code} {error.reason}. Is it a Corral server?"
            return CommandError(message, "bad_gateway" if error.code in (502, 503, 504) else "not_corral")
        if error.code == 401 and self._headers:
            message = f"Check CORRAL_ADMIN_KEY. The server says: {message}"
        elif error.code == 401:
            message = "The server needs a key: set CORRAL_ADMIN_KEY to it"
        return CommandError(message, code, document=document)


def with_client(command: Command) -> Command:
    """Give a command the connection options, and a Client as its first argument."""

    @option("server", default=f"http://127.0.0.1:{DEFAULT_PORT}", metavar="URL", help="The control plane's URL.")
    @option("admin_key", help="An admin key, or a viewer key, if it needs one.")
    @option(
        "context",
        metavar="NAME",
        shell_complete=config.complete_name,
        help="Use this context's server and key. See `corral contexts`.",
    )
    @option("ca_cert_path", metavar="FILE", help="The CA that signed the server's certificate, if it is a private one.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @wraps(command)
    def connected(
        server: str, admin_key: str | None, context: str | None, ca_cert_path: str | None, as_json: bool, **rest: Any
    ) -> None:
        if chosen := _chosen_context(context):
            server, ca_cert_path = chosen.server, ca_cert_path or chosen.ca_file
            if chosen.admin_key_env and _source_of("admin_key") != ParameterSource.COMMANDLINE:
                admin_key = _key_from(chosen.admin_key_env)
        command(Client(server, admin_key, as_json, ca_cert_path), **rest)

    return connected


def wait_option(command: Command) -> Command:
    @click.option("--wait", is_flag=True, help="Show the job's progress, and fail if it fails.")
    @click.option(
        "--wait-timeout-secs", type=FiniteFloat(min=0), help="Wait, and fail after this long. The job goes on."
    )
    @wraps(command)
    def waiting(client: Client, *arguments: Any, wait: bool, wait_timeout_secs: float | None, **rest: Any) -> None:
        if wait_timeout_secs is not None:
            client.deadline = time.monotonic() + wait_timeout_secs
        command(client, *arguments, wait=wait or wait_timeout_secs is not None, **rest)

    return waiting


class ListingGroup(click.Group):
    """A group whose `list` command runs when none is named."""

    command_class = ApiCommand

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = self._command_index(args)
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names and at is None):
            # Shell completion must still offer the other commands.
            args = args if ctx.resilient_parsing and not args else ["list", *args]
        elif args[0].startswith("-") and at is not None:
            # Options typed ahead of the command's name belong to the command.
            args = [args[at], *args[:at], *args[at + 1 :]]
        return super().parse_args(ctx, args)

    def _command_index(self, args: list[str]) -> int | None:
        """An option's value names no command, as in `workers --pool update`."""
        options = (one for command in self.commands.values() for one in command.params if isinstance(one, click.Option))
        with_value = {flag for one in options if not one.is_flag for flag in one.opts}
        for index, (before, argument) in enumerate(pairwise(["", *args])):
            if argument in self.commands and before not in with_value:
                return index
        return None


def only_match(ids: list[str], reference: str, kind: str) -> str:
    if len(ids) != 1:
        problem = f"{len(ids)} {kind}s match" if ids else f"No {kind} matches"
        message = f"{problem} {reference!r}; `corral {kind}s list` shows them"
        raise CommandError(message, "ambiguous_name" if ids else f"{kind}_not_found")
    return ids[0]


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _chosen_context(name: str | None) -> config.ServerContext | None:
    """A flag comes before a variable, and a variable before the current context."""
    by_server, by_name = _source_of("server"), _source_of("context")
    if by_server == by_name != ParameterSource.DEFAULT:
        raise click.UsageError("Both a server and a context are given. Give one of them")
    if by_name != ParameterSource.COMMANDLINE and by_server != ParameterSource.DEFAULT:
        return None
    stored = config.load()
    return stored.require(name) if (name := name or stored.current) else None


def _source_of(parameter: str) -> ParameterSource | None:
    return click.get_current_context().get_parameter_source(parameter)


def _key_from(variable: str) -> str:
    if key := os.environ.get(variable, "").strip():
        return key
    raise CommandError(f"The context's key is in the variable {variable}, which is not set", "invalid_config")


def _authorization(admin_key: str | None) -> dict[str, str]:
    # A key that was read from a file, or through a terminal, often ends in a line break.
    key = (admin_key or "").removeprefix("\N{BYTE ORDER MARK}").strip()
    if not re.fullmatch(r"[\t -~\x80-\xff]*", key):  # http.client's own error would quote it
        raise CommandError("The admin key has a line break, or another character that cannot be sent", "invalid_config")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _trusting(ca_cert_path: str) -> ssl.SSLContext:
    from corral.transport.certificates import PemFile  # late, to keep other commands quick

    try:
        pem = PemFile.read("The CA file", Path(ca_cert_path)).certificates_pem()
        return ssl.create_default_context(cadata=pem.decode())
    except (StartupError, ssl.SSLError) as error:
        raise CommandError(str(error), "invalid_config") from None


def _with_advice(cause: object) -> str:
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return f"{cause}. Is --server right?"
    from corral.transport.tls import missing_authority  # late, since it loads gRPC

    advice = f". Give its {missing} with --ca-cert-path" if (missing := missing_authority(cause)) else ""
    return f"its TLS certificate was refused: {cause.verify_message.rstrip('.')}{advice}"
