"""Flags that are also environment variables, and the kinds of value that they take."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec import inspect

Command = TypeVar("Command", bound=Callable[..., Any])

_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z\d+.-]*)://([\w.-]+|\[[\da-f:.]+\])(:(?P<port>[1-9]\d{0,4}))?", re.ASCII)
_ROOT_PATH = re.compile(r"(/(?!\.\.?(/|$))[\w.~-]+)*", re.ASCII)


class FiniteFloat(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class Words(click.types.StringParamType):
    """The type of a flag that may be repeated, and takes all the words up to the next flag."""

    def __init__(self, metavar: str) -> None:
        self._metavar = metavar

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self._metavar


class Origins(Words):
    """Gives each origin as a browser spells it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "*":
            return value
        origin = value.lower().removesuffix("/")
        if not (match := _ORIGIN.fullmatch(origin)) or int(match["port"] or 0) > 65_535:
            message = f"{value!r} is not an origin such as https://chat.example.com, with no path or wildcard"
            self.fail(message, param, ctx)
        is_default_port = (match["scheme"], match["port"]) in (("http", "80"), ("https", "443"))
        return origin.rpartition(":")[0] if is_default_port else origin


class RootPath(click.types.StringParamType):
    """Gives a path with no slash at its end, and so an empty one for `/`."""

    name = "path"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = value.removesuffix("/")
        if not _ROOT_PATH.fullmatch(path):
            self.fail(f"{value!r} is not a path such as /corral, made of letters, digits and -._~", param, ctx)
        return path


class ServerCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click gives a flag a fixed number of values, so `--flag a b` is rewritten as `--flag a --flag b`.
        greedy = {flag for param in self.params if isinstance(param.type, Words) for flag in param.opts}
        rewritten: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in greedy and rewritten[-1] != flag:
                rewritten.append(flag)
            rewritten.append(word)
        return super().parse_args(ctx, rewritten)


def option(name: str, **attributes: Any) -> Callable[[Command], Command]:
    attributes.setdefault("show_default", True)
    return click.option(flag_of(name), envvar=f"CORRAL_{name.upper()}", **attributes)


def option_of_type(shape: inspect.Type) -> dict[str, Any]:
    assert isinstance(shape, inspect.Metadata) and shape.extra_json_schema
    described, kind = {"help": shape.extra_json_schema["description"]}, shape.type
    match kind:
        case inspect.LiteralType():
            return described | {"type": click.Choice(kind.values, case_sensitive=False)}
        case inspect.IntType():
            return described | {"type": click.IntRange(kind.ge, kind.le)}
        case inspect.FloatType():
            return described | {"type": FiniteFloat(kind.ge, kind.le)}
    return described | {"is_flag": True}


def expand_home(path: str) -> Path:
    """For a `~` that no shell has seen. `Path.expanduser` would raise for a name such as `~backup.db`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
