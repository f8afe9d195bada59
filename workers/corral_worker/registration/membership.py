"""Joining the fleet and leaving it, without undoing what an operator asked for."""

import asyncio
import logging
import random
from typing import Any

from corral_worker.errors import StartupError
from corral_worker.registration.client import Client, Refused, Unavailable

log = logging.getLogger(__name__)

# Stored by the control plane, and compared at the next start, which may be of a later version. Keep the wording.
OWN_REASON = "the worker is shutting down"
OUT_OF_SERVICE = ("draining", "drained")
FIRST_RETRY_SECS, LONGEST_RETRY_SECS = 0.25, 2.0
POLL_SECS = 0.1
_OPERATORS_FIELDS = ("url", "pool", "labels", "priority", "cost", "health")


class Membership:
    def __init__(self, client: Client, advertised_url: str, role: str, bootstrap_port: int | None) -> None:
        self._client = client
        self._url = advertised_url
        self._role = {"worker_type": role, "bootstrap_port": bootstrap_port}
        self._path: str | None = None  # known once the control plane has answered

    async def join(self) -> None:
        """Keeps trying while the control plane is away. Raises `StartupError` if it refuses."""
        pause, last_problem = FIRST_RETRY_SECS, None
        while True:
            try:
                return await self._register()
            except Refused as error:
                raise StartupError(f"cannot register with {self._client.url}: {error}") from None
            except Unavailable as error:
                if str(error) != last_problem:
                    log.warning("cannot register with %s yet, and will keep trying: %s", self._client.url, error)
                last_problem = str(error)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_RETRY_SECS)

    async def leave(self, deadline: float) -> None:
        """Return when routers are done with this worker, or cannot say so by `deadline`, in the loop's time."""
        if self._path is None:
            return
        try:
            # A second drain would replace an operator's reason, deadline and force.
            if (await self._info())["status"] not in OUT_OF_SERVICE:
                await self._client.call("POST", f"{self._path}/drain", "job_id", {"reason": OWN_REASON})
            log.info("serving until the control plane has drained this worker")
            async with asyncio.timeout_at(deadline):
                while (status := (await self._info())["status"]) == "draining":  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECS)
            log.info("the control plane lists this worker as %s", status)
        except TimeoutError:
            log.warning("stopping without a confirmed drain: the grace is over")
        except (Refused, Unavailable) as error:
            if isinstance(error, Refused) and error.status == 404:
                log.info("the control plane no longer lists this worker")
            else:
                log.warning("stopping without a confirmed drain: %s: %s", self._client.url, error)

    async def _register(self) -> None:
        try:
            accepted = await self._client.call("POST", "/workers", "worker_id", {"url": self._url, **self._role})
        except Refused as error:
            # Only the control plane knows which spellings of a URL are one worker, and its 409 gives that worker's id.
            if error.status != 409 or "worker_id" not in error.body:
                raise
            self._path = f"/workers/{error.body['worker_id']}"
            await self._rejoin()
        else:
            self._path = f"/workers/{accepted['worker_id']}"
            log.info("registered with %s as %s", self._client.url, self._url)

    async def _rejoin(self) -> None:
        try:
            info = await self._info()
            if any(info.get(name) != value for name, value in self._role.items()):
                kept = {name: info[name] for name in _OPERATORS_FIELDS}
                await self._client.call("PUT", str(self._path), "job_id", kept | self._role)
                log.info("replaced the role and bootstrap port that %s was listed with", self._url)
            status = info["status"]
            if status == "failed" or (status in OUT_OF_SERVICE and info.get("drain_reason") == OWN_REASON):
                await self._client.call("POST", f"{self._path}/resume", "job_id")
                log.info("registered before as %s, and now resumed", self._url)
            elif status in OUT_OF_SERVICE:
                log.warning("an operator drained %s: it gets no requests until it is resumed", self._url)
            else:
                log.info("already registered as %s", self._url)
        except Refused as error:
            if error.status == 404:
                raise Unavailable("this worker was removed just now") from None
            raise

    async def _info(self) -> dict[str, Any]:
        assert self._path
        return await self._client.call("GET", self._path, "status")
