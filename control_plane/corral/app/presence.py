"""Telling, by the data folder's lock files, which processes have stopped, and giving up their leases."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from corral.app.data_dir import DataDir
from corral.fleet import processes
from corral.store import routers
from corral.store.database import Database, StoreUnavailable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Presence:
    database: Database
    data_dir: DataDir
    process_id: str
    #: The database is in the folder, so each of its routers has a lock file there, or came with a restored backup.
    owns_database: bool

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        with self.data_dir.presence(self.process_id):
            await self.retire_the_dead()
            try:
                yield
            finally:
                try:
                    await self._retire(self.process_id)
                except StoreUnavailable as error:
                    log.warning("The next process on this data folder will give up this one's leases. %s", error)

    async def retire_the_dead(self) -> None:
        suspects = await self.database.read(routers.ids) if self.owns_database else []
        for process_id in self.data_dir.dead_processes(set(suspects) - {self.process_id}):
            await self._retire(process_id)

    async def _retire(self, process_id: str) -> None:
        await self.database.write(processes.retire, process_id)
        self.data_dir.forget_process(process_id)
