"""Bringing a database's schema up to date."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory

from corral.domain.errors import StartupError


def refuse_unknown_schema(connection: sa.Connection, name: str) -> None:
    tables = sa.inspect(connection).get_table_names()
    if not tables:
        return
    if "alembic_version" not in tables:
        raise StartupError(f"{name} is not a Corral database, and was left untouched")
    scripts = ScriptDirectory.from_config(alembic_config(connection))
    if unknown := _versions(connection) - {script.revision for script in scripts.walk_revisions()}:
        raise StartupError(
            f"{name} was written by a newer version of Corral (schema {min(unknown)}; this one knows up to "
            f"{scripts.get_current_head()}) and was left untouched. Upgrade Corral, or use another database"
        )


def is_current(connection: sa.Connection) -> bool:
    if not sa.inspect(connection).has_table("alembic_version"):
        return False
    head = ScriptDirectory.from_config(alembic_config(connection)).get_current_head()
    return _versions(connection) == {head}


def upgrade(connection: sa.Connection) -> None:
    """The caller holds the write lock, so that processes that start together migrate once, and all or nothing."""
    command.upgrade(alembic_config(connection), "head")


def alembic_config(connection: sa.Connection) -> Config:
    package = Path(__file__).parents[1]
    # A wheel carries the migrations inside the package; a checkout has them at its root.
    folder = package / "migrations" if (package / "migrations").is_dir() else package.parents[1] / "migrations"
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


def _versions(connection: sa.Connection) -> set[str]:
    return set(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalars())
