"""Routers' leases and reports, and the drains that they prove."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import sqlalchemy as sa
from msgspec.structs import asdict, replace

from corral.domain.routers import BlockingRouter, RouterLease, RouterReport
from corral.domain.traffic import RouterTraffic, TotalTraffic, total
from corral.domain.words import describe_cut
from corral.domain.workers import DrainOwner, Suspicion, Traffic, Worker
from corral.store import events, jobs, snapshots
from corral.store import workers as worker_rows
from corral.store.database import Transaction
from corral.store.tables import registry, routers, traffic, workers

LEASE_SECS = 10.0

_same_pair = (traffic.c.router_id == routers.c.id) & (traffic.c.worker_id == workers.c.id)
_has_seen_drain = routers.c.revision >= workers.c.drain_revision
# A drain still waits for a router whose lease has expired, since that router may still be serving.
_blocks_drain = ~_has_seen_drain | sa.exists().where(_same_pair, traffic.c.in_flight > 0).correlate(routers, workers)
_HOLD = sa.select(registry.c.incarnation, registry.c.drains_held_until)
_PROVEN = workers.select().where(
    workers.c.lifecycle == "draining", ~sa.exists().select_from(routers).where(_blocks_drain).correlate(workers)
)


def join(tx: Transaction, router_id: str, address: str) -> None:
    """Take a lease. Until its first report, the router blocks every drain."""
    if tx.execute(routers.select().where(routers.c.id == router_id)).first() is None:
        tx.execute(routers.insert().values(id=router_id, address=address, revision=0, lease_until=tx.now + LEASE_SECS))


def report(
    tx: Transaction, router_id: str, news: RouterReport, number: int | None = None, *, is_difference: bool = False
) -> bool:
    """Renew the lease, and record the traffic. False if the lease, or the report before a difference, is gone."""
    is_held = drains_are_held(tx)
    own = routers.update().where(routers.c.id == router_id)
    if number and is_difference:
        own = own.where(routers.c.report_number == number - 1)
    # A revision that a restore has lost cannot prove a drain, since its number may have been reused.
    revision = news.revision if news.stamp is None or snapshots.is_in_history(tx, news.stamp) else 0
    lease = {"revision": revision, "lease_until": tx.now + LEASE_SECS, "report_number": number, "queues": news.queues}
    if tx.execute(own.values(lease)).rowcount == 0:
        return False
    if news.traffic:
        _record_traffic(tx, router_id, revision, news.traffic)
    if not is_held:
        _mark_drained(tx)
    return True


def rejoin(tx: Transaction, router_id: str, address: str, news: RouterReport, number: int) -> None:
    """For a router that was dismissed, or whose row a restore has lost. Other routers may be missing too."""
    hold_drains(tx, f"the router at {address} found its lease or its last reports gone")
    join(tx, router_id, address)
    report(tx, router_id, news, number)


def _record_traffic(tx: Transaction, router_id: str, revision: int, news: Mapping[str, Traffic]) -> None:
    columns = sa.select(workers.c.id, workers.c.lifecycle, workers.c.drain_revision)
    known = tx.execute(columns.where(workers.c.id.in_(news))).all()
    tx.execute(traffic.delete().where(traffic.c.router_id == router_id, traffic.c.worker_id.in_([w.id for w in known])))
    if rows := [{"router_id": router_id, "worker_id": w.id, **asdict(news[w.id])} for w in known]:
        tx.execute(traffic.insert(), rows)
    for row in known:
        # The drain was proven without this router, or a restore has lost a later resume.
        if row.lifecycle == "drained" and (news[row.id].in_flight or revision < (row.drain_revision or 0)):
            worker = worker_rows.transition(tx, row.id, "in_use", drain_revision=tx.bump_revision())
            message = f"{worker.spec.url} is draining again: a router that the drain did not count may be using it"
            events.record(tx, "worker.draining", message, worker_id=row.id)


def leases(tx: Transaction, worker_id: str | None = None) -> list[RouterLease]:
    """With the requests in flight on that worker, or else on all."""
    counted = [traffic.c.router_id == routers.c.id, *([traffic.c.worker_id == worker_id] if worker_id else [])]
    in_flight = sa.select(sa.func.sum(traffic.c.in_flight)).where(*counted).scalar_subquery()
    rows = tx.execute(sa.select(routers, in_flight.label("in_flight")).order_by(routers.c.address))
    return [
        RouterLease(r.id, r.address, r.revision, r.lease_until, r.lease_until < tx.now, r.in_flight or 0) for r in rows
    ]


def silent_secs(tx: Transaction) -> dict[str, float]:
    """By router id, the time since its last report."""
    return {row.id: tx.now - (row.lease_until - LEASE_SECS) for row in tx.execute(routers.select())}


def have_reported_since(tx: Transaction, moment: float) -> bool:
    """Whether every router has, apart from the silent ones. After an outage, those get time to reconnect."""
    late = [secs for secs in silent_secs(tx).values() if secs > tx.now - moment]
    return all(min(secs, tx.secs_since_outage) > LEASE_SECS for secs in late)


def remove(tx: Transaction, router_id: str) -> None:
    """Forget a router that is known to have stopped, keeping its request counts."""
    own = traffic.c.router_id == router_id
    sent = sa.select(traffic.c.requests_total).where(own, traffic.c.worker_id == workers.c.id).scalar_subquery()
    served = workers.c.id.in_(sa.select(traffic.c.worker_id).where(own))
    tx.execute(workers.update().where(served).values(past_requests=workers.c.past_requests + sent))
    tx.execute(routers.delete().where(routers.c.id == router_id))
    settle_drains(tx)


def settle_drains(tx: Transaction) -> None:
    """Mark as drained each worker that no router blocks."""
    if not drains_are_held(tx):
        _mark_drained(tx)


def drains_are_held(tx: Transaction) -> bool:
    """Also begins a hold, if the database may have lost commits since this was last asked."""
    incarnation, held_until = tx.execute(_HOLD).one()
    if incarnation != tx.incarnation:
        tx.execute(registry.update().values(incarnation=tx.incarnation))
        if incarnation is not None:
            hold_drains(tx, "the database was restarted, restored or replaced by a standby")
            return True
    return held_until is not None and tx.now < held_until


def hold_drains(tx: Transaction, cause: str) -> None:
    """Prove no drain until routers that are not listed have had time to join, and the listed ones report again."""
    tx.execute(registry.update().values(drains_held_until=tx.now + LEASE_SECS))
    tx.execute(routers.update().values(revision=0))
    events.record(tx, "drains.held", f"Drains wait {LEASE_SECS:g} s for routers to report: {cause}")


def _mark_drained(tx: Transaction) -> None:
    for row in tx.execute(_PROVEN).all():
        worker = worker_rows.from_row(tx, row)
        fields = worker_rows.Fields(job_error=None, cut=False)
        if cut := requests_cut(tx, worker):
            fields["drain_owner"] = replace(worker.drain_owner or DrainOwner(events.SYSTEM), requests_cut=cut)
        worker_rows.transition(tx, row.id, "drain_proven", **fields)
        message = f"{row.spec.url} is drained and safe to stop" + (f". {describe_cut(cut)}" if cut else "")
        events.record(tx, "worker.drained", message, worker_id=row.id)
        jobs.wake_for_worker(tx, row.id)


def blocking(tx: Transaction, worker: Worker) -> list[BlockingRouter]:
    query = (
        sa.select(routers.c.address, routers.c.lease_until, traffic.c.in_flight, traffic.c.activity, _has_seen_drain)
        .join_from(routers, workers, workers.c.id == worker.id)
        .outerjoin(traffic, _same_pair)
        .where(~_has_seen_drain | (traffic.c.in_flight > 0))
    )
    return [
        BlockingRouter(address, count or 0, until < tx.now, activity.open_requests if activity else (), has_seen)
        for address, until, count, activity, has_seen in tx.execute(query)
    ]


def requests_cut(tx: Transaction, worker: Worker) -> int:
    """Since it was taken out of service. The count is complete once the drain is proven."""
    if worker.lifecycle != "draining":
        return worker.requests_cut
    # A router that has not seen this drain still reports the count of the last one.
    current = (traffic.c.worker_id == worker.id) & (routers.c.revision >= (worker.drain_revision or 0))
    reports = tx.execute(sa.select(traffic.c.activity).join_from(traffic, routers).where(current)).scalars()
    return worker.requests_cut + sum(activity.requests_cut for activity in reports)


def total_traffic(tx: Transaction, own_id: str) -> Callable[[str, Traffic], TotalTraffic]:
    """A look-up by worker id. It is given the traffic of the caller's own router, which is newer than its report."""
    others = _reports(tx, routers.c.id != own_id)
    own_address = tx.execute(sa.select(routers.c.address).where(routers.c.id == own_id)).scalar()
    served = sa.select(workers.c.id, workers.c.past_requests).where(workers.c.past_requests > 0)
    past = {worker_id: count for worker_id, count in tx.execute(served)}  # noqa: C416

    def look_up(worker_id: str, own: Traffic) -> TotalTraffic:
        mine = [RouterTraffic(own_address or "", False, own)] if own_address or own.requests_total else []
        return total([*mine, *others.get(worker_id, ())], past.get(worker_id, 0))

    return look_up


def traffic_of(tx: Transaction, worker_ids: Collection[str]) -> dict[tuple[str, str], Traffic]:
    """By worker id and router id, from the routers that are still reporting."""
    rows = tx.execute(_live_traffic(tx).where(traffic.c.worker_id.in_(worker_ids)))
    return {(row.worker_id, row.router_id): _traffic(row) for row in rows}


def failing(tx: Transaction) -> set[str]:
    """The ids of the workers whose circuits keep them from counting as serving."""
    tripped = sa.select(traffic.c.worker_id).where(traffic.c.circuit != "closed").correlate(None)
    reports = _reports(tx, traffic.c.worker_id.in_(tripped))
    return {worker_id for worker_id in reports if total(reports[worker_id]).is_failing}


def suspects(tx: Transaction) -> dict[str, Suspicion]:
    """By worker id. Of several routers' suspicions, a stall comes first."""
    rows = tx.execute(_live_traffic(tx).where(traffic.c.suspicion.is_not(None)))
    return {row.worker_id: row.suspicion for row in sorted(rows, key=lambda row: row.suspicion == "stalled")}


def _reports(tx: Transaction, wanted: sa.ColumnElement[bool]) -> dict[str, list[RouterTraffic]]:
    """By worker id."""
    found = defaultdict(list)
    query = sa.select(traffic, routers.c.address, routers.c.lease_until).join_from(traffic, routers).where(wanted)
    for row in tx.execute(query):
        found[row.worker_id].append(RouterTraffic(row.address, row.lease_until < tx.now, _traffic(row)))
    return found


def _live_traffic(tx: Transaction) -> sa.Select[*tuple[Any, ...]]:
    return traffic.select().join_from(traffic, routers).where(routers.c.lease_until >= tx.now)


def _traffic(row: sa.Row[*tuple[Any, ...]]) -> Traffic:
    return Traffic(*(getattr(row, name) for name in Traffic.__struct_fields__))
