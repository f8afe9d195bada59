"""Each model's policy and aliases."""

from corral.domain.specs import API_SOURCE, ModelSettings
from corral.store.database import Transaction
from corral.store.tables import models

_ALL = models.select()


def all_settings(tx: Transaction) -> dict[str, ModelSettings]:
    return {row.id: row.settings for row in tx.execute(_ALL)}


def sources(tx: Transaction) -> dict[str, str]:
    """Who last set each model."""
    return {row.id: row.source for row in tx.execute(_ALL)}


def put(tx: Transaction, model_id: str, settings: ModelSettings, source: str = API_SOURCE) -> None:
    tx.bump_revision()
    tx.execute(models.delete().where(models.c.id == model_id))
    if settings != ModelSettings():
        tx.execute(models.insert().values(id=model_id, settings=settings, source=source))
