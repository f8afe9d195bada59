"""The records of recent failed and slow requests."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import msgspec
import sqlalchemy as sa

from corral.domain.errors import NotFound
from corral.domain.request_records import RequestRecord
from corral.store.database import Transaction
from corral.store.tables import requests

StatusFilter = int | Literal["failed", "slow", "4xx", "5xx"]

#: Of each kind, so that a flood of refusals pushes out neither the server's errors nor the slow requests.
KEPT = 10_000

_status = requests.c.status
_KINDS = {"slow": _status < 400, "4xx": _status.between(400, 499), "5xx": _status >= 500}


def add(tx: Transaction, records: Sequence[RequestRecord]) -> None:
    rows = [
        {
            "id": one.id,
            "at": one.at.timestamp(),
            "key": one.key,
            "model": one.model,
            "status": one.status,
            "record": one,
        }
        for one in records
    ]
    if rows:
        tx.execute(requests.insert(), rows)


def require(tx: Transaction, request_id: str, at: datetime | None = None) -> RequestRecord:
    """The newest, or the one that arrived `at` that time, since clients may choose their own ids."""
    query = sa.select(requests.c.record).where(requests.c.id == request_id).order_by(requests.c.number.desc())
    query = query.where(requests.c.at == at.timestamp()) if at else query
    record: RequestRecord | None = tx.execute(query.limit(1)).scalar()
    if record is None:
        message = f"No request has the id {request_id}. Only recent failed, retried or slow ones are kept"
        raise NotFound(message, code="request_not_found")
    return record


def page(
    tx: Transaction,
    *,
    limit: int,
    offset: int = 0,
    key: str | None = None,
    model: str | None = None,
    status: StatusFilter | None = None,
) -> tuple[list[RequestRecord], int]:
    """Matching records, newest first, and how many there are in all."""
    conditions = [requests.c["key"] == key] if key else []
    if model:
        as_route = f'"route":{msgspec.json.encode(model).decode()}'
        names_route = sa.type_coerce(requests.c.record, sa.Text).contains(as_route, autoescape=True)
        conditions.append((requests.c.model == model) | names_route)
    if status:
        conditions.append(_status == status if isinstance(status, int) else _KINDS.get(status, _status >= 400))
    query = sa.select(requests.c.record).where(*conditions).order_by(requests.c.number.desc())
    found = list(tx.execute(query.limit(limit).offset(offset)).scalars())
    return found, tx.execute(sa.select(sa.func.count()).select_from(requests).where(*conditions)).scalar_one()


def names(tx: Transaction) -> dict[str, list[str]]:
    """The keys and the models that have records."""
    pairs = tx.execute(sa.select(requests.c["key"], requests.c.model).distinct()).mappings().all()
    return {name: sorted({pair[name] for pair in pairs if pair[name]}, key=str.casefold) for name in ("key", "model")}


def prune(tx: Transaction, before: float) -> None:
    tx.execute(requests.delete().where(requests.c.at < before))
    for kind in _KINDS.values():
        newest = sa.select(requests.c.number).where(kind).order_by(requests.c.number.desc())
        if (last := tx.execute(newest.offset(KEPT).limit(1)).scalar()) is not None:
            tx.execute(requests.delete().where(kind, requests.c.number <= last))
