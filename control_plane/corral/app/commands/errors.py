"""A command's errors: a line for people and, with --json, a document for programs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import click

from corral.app.commands.output import printable
from corral.domain.errors import CorralError


class CommandError(click.ClickException):
    def __init__(self, message: str, code: str, *, document: Any = None) -> None:
        """`document` is what --json prints, in place of an error of the API's form."""
        super().__init__(printable(message))
        self.code = code
        self.document = document or _error_body(message, code)


class ApiCommand(click.Command):
    usage_exit_code = 2

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["as_json"] = "--json" in takewhile(lambda word: word != "--", args)
        with self._reporting(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with self._reporting(ctx):
            try:
                return super().invoke(ctx)
            except CorralError as error:
                raise CommandError(error.message, error.code, document=error.body()) from None

    @contextmanager
    def _reporting(self, ctx: click.Context) -> Iterator[None]:
        try:
            yield
        except click.ClickException as error:
            if isinstance(error, click.UsageError):
                error.exit_code = self.usage_exit_code  # type: ignore[misc]
            if ctx.meta["as_json"]:
                own = error if isinstance(error, CommandError) else CommandError(error.format_message(), "usage")
                click.echo(json.dumps(own.document, indent=2))
            raise


def _error_body(message: str, code: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "cli_error", "code": code, "param": None}}
