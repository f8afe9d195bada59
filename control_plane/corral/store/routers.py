"""Routers' leases and reports, and the drains that they prove."""

from collections import defaultdict

import sqlalchemy as sa
from msgspec.structs import asdict

from corral.domain.routers import Holdout, RouterLease, RouterReport
from corral.domain.workers import Traffic, Worker
from corral.store import events, jobs
from corral.store import workers as worker_rows
from corral.store.database import Transaction
from corral.store.tables import routers, traffic, workers

LEASE_SECS = 10.0

_same_pair = (traffic.c.router_id == routers.c.id) & (traffic.c.worker_id == workers.c.id)
# An expired lease excuses nobody: that router may still be serving.
_holds_out = (routers.c.revision < workers.c.drain_revision) | sa.exists().where(
    _same_pair, traffic.c.in_flight > 0
).correlate(routers, workers)
_PROVEN = workers.select().where(
    workers.c.lifecycle == "draining", ~sa.exists().select_from(routers).where(_holds_out).correlate(workers)
)


def join(tx: Transaction, router_id: str, address: str) -> None:
    """Take a lease. Until its first report, the router holds out on every drain."""
    if tx.execute(routers.select().where(routers.c.id == router_id)).first() is None:
        tx.execute(routers.insert().values(id=router_id, address=address, revision=0, lease_until=tx.now + LEASE_SECS))


def report(tx: Transaction, router_id: str, news: RouterReport) -> bool:
    """Renew the lease, and record the traffic that changed since the last report. False if there is no lease."""
    lease = {"revision": news.revision, "lease_until": tx.now + LEASE_SECS}
    if tx.execute(routers.update().where(routers.c.id == router_id).values(lease)).rowcount == 0:
        return False
    if news.traffic:
        known = list(tx.execute(sa.select(workers.c.id).where(workers.c.id.in_(news.traffic))).scalars())
        tx.execute(traffic.delete().where(traffic.c.router_id == router_id, traffic.c.worker_id.in_(known)))
        if rows := [{"router_id": router_id, "worker_id": w, **asdict(news.traffic[w])} for w in known]:
            tx.execute(traffic.insert(), rows)
    settle_drains(tx)
    return True


def leases(tx: Transaction, worker_id: str | None = None) -> list[RouterLease]:
    """With the requests in flight on that worker, or else on all."""
    counted = [traffic.c.router_id == routers.c.id, *([traffic.c.worker_id == worker_id] if worker_id else [])]
    in_flight = sa.select(sa.func.sum(traffic.c.in_flight)).where(*counted).scalar_subquery()
    rows = tx.execute(sa.select(routers, in_flight.label("in_flight")).order_by(routers.c.address))
    return [
        RouterLease(r.id, r.address, r.revision, r.lease_until, r.lease_until < tx.now, r.in_flight or 0) for r in rows
    ]


def ids(tx: Transaction) -> list[str]:
    return list(tx.execute(sa.select(routers.c.id)).scalars())


def remove(tx: Transaction, router_id: str) -> None:
    """Forget a router that is known to have stopped, keeping its request counts."""
    own = traffic.c.router_id == router_id
    sent = sa.select(traffic.c.requests_total).where(own, traffic.c.worker_id == workers.c.id).scalar_subquery()
    served = workers.c.id.in_(sa.select(traffic.c.worker_id).where(own))
    tx.execute(workers.update().where(served).values(past_requests=workers.c.past_requests + sent))
    tx.execute(routers.delete().where(routers.c.id == router_id))
    settle_drains(tx)


def settle_drains(tx: Transaction) -> None:
    """Mark as drained each worker that no router holds out on. Nothing else writes `drained`."""
    for row in tx.execute(_PROVEN).all():
        worker_rows.update(tx, row.id, lifecycle="drained", job_error=None, cut=False)
        events.record(tx, "worker.drained", f"{row.spec.url} is drained and safe to stop", worker_id=row.id)
        jobs.wake_for_worker(tx, row.id, "waiting")


def holdouts(tx: Transaction, worker: Worker) -> list[Holdout]:
    in_flight = sa.select(traffic.c.in_flight).where(_same_pair).correlate(routers, workers).scalar_subquery()
    query = (
        sa.select(routers.c.address, in_flight, routers.c.lease_until)
        .join_from(routers, workers, workers.c.id == worker.id)
        .where(_holds_out)
    )
    return [Holdout(address, count or 0, until < tx.now) for address, count, until in tx.execute(query)]


def traffic_of_others(tx: Transaction, router_id: str) -> dict[str, list[Traffic]]:
    """By worker id: what every other router reports, and what past ones sent."""
    found = defaultdict(list)
    for row in tx.execute(traffic.select().where(traffic.c.router_id != router_id)):
        found[row.worker_id].append(Traffic(row.in_flight, row.requests_total, row.circuit, row.error))
    past = sa.select(workers.c.id, workers.c.past_requests).where(workers.c.past_requests > 0)
    for worker_id, count in tx.execute(past):
        found[worker_id].append(Traffic(requests_total=count))
    return found
