"""Printing a list once, or watching it."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import click

from corral.app.commands.client import Client, Command
from corral.app.commands.output import table

Item = dict[str, Any]

WATCH_SECS = 1.0
watch_option = click.option("--watch", "-w", is_flag=True, help="Go on printing what changes, until Ctrl-C.")


def filter_option(flag: str, values: Sequence[str], help: str) -> Callable[[Command], Command]:
    """Its values are listed and completed. The server checks them, since a newer one may know more."""

    def complete(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
        return [value for value in values if value.startswith(begun)]

    return click.option(flag, shell_complete=complete, help=f"{help}: {', '.join(values)}.")


@dataclass(frozen=True)
class Listing:
    path: str
    #: The field of the response that has the items.
    field: str
    headings: Sequence[str]
    row: Callable[[Item], Sequence[Any]]
    #: The columns whose change prints no new row, since they change all the time.
    busy_columns: Sequence[str] = ()
    #: The field that identifies an item.
    key: str = "id"

    def show(self, client: Client, query: dict[str, Any], empty: str, *, watch: bool) -> None:
        if watch:
            with suppress(KeyboardInterrupt):
                self._watch(client, query)
            return
        listing = client.call("GET", self.path, **query)
        items, total = listing[self.field], listing["total"]
        rest = f"\n{len(items)} of {total} shown; see --limit and --offset." if len(items) < total else ""
        client.show(listing, lambda: table([self.headings, *map(self.row, items)]) + rest if total else empty)

    def _watch(self, client: Client, query: dict[str, Any]) -> None:
        """A row, or with --json a line, for each item that is new or has changed."""
        known: dict[Any, Item] | None = None
        widths: list[int] = []
        while True:
            items = {item[self.key]: item for item in self._fetch(client, query, known)}
            # A list with pages is newest first, and its old items only fall off its end.
            is_paged, before = "limit" in query, known or {}
            news = [one for key, one in items.items() if key not in before or self._differs(one, before[key])]
            gone = [] if is_paged else [key for key in before if key not in items]
            news = news[::-1] if is_paged else news
            if client.as_json:
                lines = [json.dumps(one) for one in (*news, *({self.key: key, "removed": True} for key in gone))]
            else:
                rows = [*([] if known is not None else [self.headings]), *map(self.row, news)]
                lines = [table(rows, widths)] if rows else []
                lines += [f"{'  '.join(map(str, self.row(before[key])[:2]))} is no longer listed" for key in gone]
            for line in lines:
                click.echo(line)
            known = before | items if is_paged else items
            time.sleep(WATCH_SECS)

    def _fetch(self, client: Client, query: dict[str, Any], known: dict[Any, Item] | None) -> list[Item]:
        """After a burst of new items, it reads on until a page reaches one that it knows."""
        items: list[Item] = client.poll(self.path, **query)[self.field]
        page = items if "limit" in query and known is not None else []
        while page and page[-1][self.key] not in (known or ()):
            page = client.poll(self.path, **query | {"offset": query["offset"] + len(items)})[self.field]
            items += takewhile(lambda item: item[self.key] not in (known or ()), page)
        return items

    def _differs(self, new: Item, old: Item) -> bool:
        columns = zip(self.headings, self.row(new), self.row(old), strict=True)
        return any(now != then for heading, now, then in columns if heading not in self.busy_columns)
