"""The CLI's config file: named servers, and which of them is current. It names keys' variables, and holds no key."""

import os
from pathlib import Path

import click
import msgspec
import yaml

from corral.app.commands.errors import CommandError
from corral.app.options import expand_home
from corral.domain.decoding import Input, convert, suggestion
from corral.domain.errors import InvalidRequest
from corral.domain.specs import Name, VariableName

_MAX_BYTES = 1 << 20


class ServerContext(Input, frozen=True, omit_defaults=True):
    server: Name
    admin_key_env: VariableName | None = None
    ca_cert_path: Name | None = None

    @property
    def ca_file(self) -> str | None:
        """A path that was written by hand must mean the same in every working folder."""
        return self.ca_cert_path and str(path().parent / expand_home(self.ca_cert_path))


class Config(Input, frozen=True, omit_defaults=True):
    current: Name | None = None
    contexts: dict[Name, ServerContext] = msgspec.field(default_factory=dict)

    def require(self, name: str) -> ServerContext:
        if name not in self.contexts:
            message = f"{path()} has no context named {name!r}. {suggestion(name, self.contexts)}"
            raise CommandError(message.strip(), "context_not_found")
        return self.contexts[name]


def path() -> Path:
    return Path(os.environ.get("CORRAL_CONFIG") or Path(click.get_app_dir("corral"), "config.yaml"))


def load() -> Config:
    try:
        if path().stat().st_size > _MAX_BYTES:
            raise InvalidRequest("it is larger than 1 MiB")
        # This loader keeps every value as text, so a context can be named `no` or `2024`.
        document = yaml.load(path().read_bytes(), yaml.BaseLoader) or {}
        if isinstance(document, dict):  # and it gives empty text for `contexts:` with nothing after it
            document = {name: value for name, value in document.items() if value != ""}
        return convert(document, Config)
    except FileNotFoundError:
        return Config()
    except (OSError, yaml.YAMLError, InvalidRequest) as error:
        raise CommandError(f"Cannot read {path()}: {' '.join(str(error).split())}", "invalid_config") from None


def complete_name(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    try:
        return [name for name in load().contexts if name.startswith(begun)]
    except CommandError:
        return []


def save(config: Config) -> None:
    try:
        path().parent.mkdir(parents=True, exist_ok=True)
        with click.open_file(path(), "w", encoding="utf-8", atomic=True) as file:
            yaml.safe_dump(msgspec.to_builtins(config), file, sort_keys=False, allow_unicode=True)
    except OSError as error:
        raise CommandError(f"Cannot write {path()}: {error.strerror}", "invalid_config") from None
