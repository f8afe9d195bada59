"""The declared routes. Each change makes a new snapshot."""

from corral.domain.routes import Route
from corral.store.database import Transaction
from corral.store.tables import routes

_ALL = routes.select().order_by(routes.c.name)


def every(tx: Transaction) -> dict[str, Route]:
    return {row.name: row.declared for row in tx.execute(_ALL)}


def sources(tx: Transaction) -> dict[str, str]:
    """Who last set each route."""
    return {row.name: row.source for row in tx.execute(_ALL)}


def put(tx: Transaction, name: str, route: Route, source: str) -> None:
    delete(tx, name)
    tx.execute(routes.insert().values(name=name, declared=route, source=source))


def delete(tx: Transaction, name: str) -> None:
    tx.bump_revision()
    tx.execute(routes.delete().where(routes.c.name == name))
