"""Rotating the secret key: resealing what is stored, and telling when the fallback key can be dropped."""

import asyncio
import logging
from datetime import UTC, datetime
from typing import NoReturn

from msgspec import Struct

from corral.jobs.periodic import repeat
from corral.store import events, key_holders, responses, sealed_values
from corral.store.database import Database, Transaction
from corral.store.key_holders import KeyHolder

log = logging.getLogger(__name__)

# Small enough that resealing never holds up other writers for long.
_BATCH = 500


class SecretKeyStatus(Struct):
    """As the answering process sees it. Keys are named by their fingerprints."""

    key: str
    fallback: str | None
    #: A process still seals with the fallback key, or something stored needs it.
    fallback_needed: bool
    processes: list[KeyHolder]
    #: By kind, the stored values that only the fallback key opens.
    under_fallback: dict[str, int]
    #: When the last of the stored responses among them expires.
    responses_expire_at: datetime | None
    #: By kind, those that neither key opens.
    unreadable: dict[str, int]


def status(tx: Transaction) -> SecretKeyStatus:
    processes, (under_fallback, unreadable) = key_holders.running(tx), sealed_values.count(tx)
    fallback = tx.sealer.fallback.fingerprint if tx.sealer.fallback else None
    stored, expire_at = responses.under_key(tx, fallback) if fallback else (0, None)
    if stored:
        under_fallback["responses"] = stored
    return SecretKeyStatus(
        key=tx.sealer.key.fingerprint,
        fallback=fallback,
        fallback_needed=bool(under_fallback) or any(process.key == fallback for process in processes),
        processes=processes,
        under_fallback=under_fallback,
        responses_expire_at=datetime.fromtimestamp(expire_at, UTC) if expire_at else None,
        unreadable=unreadable,
    )


class KeyRotation:
    """Runs in every process. It announces the process's keys, and reseals once all seal with the same one."""

    def __init__(self, database: Database, process_id: str, address: str) -> None:
        self._database = database
        self._id = process_id
        self._address = address
        self._warned_of: set[str] = set()

    async def announce(self) -> None:
        """First called before the process can seal anything."""
        # Stretching a key takes a while, which neither the event loop nor the write lock should wait for.
        own = await asyncio.to_thread(self._own_record)
        holders = await self._database.write(_announce, own)
        unknown = {holder.key: holder for holder in holders if holder.key not in (own.key, own.fallback)}
        for key in unknown.keys() - self._warned_of:
            log.warning(
                "The process at %s seals with the secret key %s, which this process does not have. "
                "`corral secret-key` lists each process's keys",
                unknown[key].address,
                key,
            )
        self._warned_of = set(unknown)

    async def run(self) -> NoReturn:
        await repeat(self.tick, key_holders.LEASE_SECS / 3)

    async def tick(self) -> None:
        await self.announce()
        if self._database.sealer.fallback is not None and await self._database.read(_can_reseal):
            while await self._database.write(_reseal_batch) == _BATCH:
                pass

    def _own_record(self) -> KeyHolder:
        key, fallback = self._database.sealer.key, self._database.sealer.fallback
        return KeyHolder(self._id, self._address, key.fingerprint, fallback.fingerprint if fallback else None)


def _announce(tx: Transaction, own: KeyHolder) -> list[KeyHolder]:
    key_holders.renew(tx, own)
    return key_holders.running(tx)


def _all_seal_alike(tx: Transaction) -> bool:
    """Otherwise two processes would undo each other's work, or one could no longer read what it reads now."""
    return all(holder.key == tx.sealer.key.fingerprint for holder in key_holders.running(tx))


def _can_reseal(tx: Transaction) -> bool:
    return _all_seal_alike(tx) and bool(sealed_values.count(tx).under_fallback)


def _reseal_batch(tx: Transaction) -> int:
    if moved := sealed_values.reseal(tx, _BATCH) if _all_seal_alike(tx) else 0:
        message = f"{moved} stored secret(s) were moved to the secret key {tx.sealer.key.fingerprint}"
        events.record(tx, "secrets.resealed", message)
    return moved
