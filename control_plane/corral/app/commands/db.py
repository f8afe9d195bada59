"""`corral db`. These commands open the database themselves, and need no server."""

from contextlib import suppress
from pathlib import Path

import click

from corral.app.commands.output import table, warn
from corral.app.commands.secret_key import in_words
from corral.app.data_dir import DATABASE_FILE, SECRET_KEY_FILE
from corral.app.options import expand_home, option
from corral.app.settings import default_data_dir
from corral.domain.errors import CorralError, StartupError


@click.group()
def db() -> None:
    """Move the database."""


@db.command()
@click.option("--to", "target_url", envvar="CORRAL_DATABASE_URL", show_envvar=True, required=True, metavar="URL",
              help="An empty PostgreSQL database.")  # fmt: skip
@click.option("--from", "source", metavar="FILE", help="The SQLite file.  [default: corral.db in the data folder]")
@option("data_dir", type=click.Path(path_type=Path), help="The data folder.  [default: ~/.local/share/corral]")
@option("secret_key", help="Only to check that it opens the stored secrets.  [default: the data folder's]")
@option("fallback_secret_key", help="The same, during a rotation.")
def copy(
    target_url: str, source: str | None, data_dir: Path | None, secret_key: str | None, fallback_secret_key: str | None
) -> None:
    """Copy everything from SQLite to PostgreSQL. Stop Corral first.

    The source is not changed. If the copy fails, neither is the target.
    """
    from corral.app.database_copy import copy_database  # late, to keep the other commands quick
    from corral.store.sealing import Sealer

    if source and "://" in source and not source.startswith("sqlite:///"):
        raise click.BadParameter("it takes a SQLite file, or sqlite:///FILE", param_hint="--from")
    folder = (data_dir or default_data_dir()).expanduser()
    path = expand_home(source.removeprefix("sqlite:///")) if source else folder / DATABASE_FILE
    if not data_dir and (path.parent / SECRET_KEY_FILE).exists():  # --from names the file of another data folder
        folder = path.parent
    key_file, key_in_file = folder / SECRET_KEY_FILE, ""
    with suppress(OSError):
        key_in_file = key_file.read_text(errors="replace").strip()
    try:
        copied = copy_database(path, target_url, Sealer(secret_key or key_in_file, fallback_secret_key))
    except (StartupError, CorralError) as error:
        raise click.ClickException(str(error)) from None

    click.echo(table([("TABLE", "ROWS"), *(row for row in sorted(copied.rows.items()) if row[1])]))
    click.echo(f"\nCopied {path} to {copied.target}. Start every process with that CORRAL_DATABASE_URL.")
    if key_in_file and not secret_key:
        click.echo(f"A process with another data folder needs the text of {key_file} as its CORRAL_SECRET_KEY.")
    else:
        click.echo("Keep the same CORRAL_SECRET_KEY.")
    if copied.unreadable:
        warn(
            f"some secrets need a key that this command was not given ({in_words(copied.unreadable)}). "
            "They were copied, and Corral needs that key as CORRAL_SECRET_KEY to use them"
        )
