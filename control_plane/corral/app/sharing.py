"""Connecting a router to the others: by sockets if they have one data folder, and through Redis."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from corral.app.data_dir import DataDir
from corral.app.process import TICK_SECS, Process
from corral.dispatch.router import Router
from corral.dispatch.sharing import HEARTBEAT_SECS, Send, Sharing
from corral.jobs.periodic import repeat
from corral.transport.mesh import Mesh
from corral_common.shm import scratch_folder

log = logging.getLogger(__name__)


async def start_sharing(process: Process, router: Router, data_dir: DataDir) -> Collection[str]:
    """The router must have its table. Gives a live view of the ids of the routers that it hears."""
    by_redis: Send | None = None

    def send(message: bytes, to: str | None) -> None:
        if not mesh.send(message, to) and by_redis:
            by_redis(message, to)

    sharing = Sharing(router, process.id, send)
    process.stack.push_async_callback(sharing.close)
    process.metrics.append(sharing.metrics)
    mesh = Mesh(_socket_folder(data_dir), process.id, sharing.receive, sharing.send_whole, sharing.forget)
    process.stack.callback(mesh.close)
    try:
        await mesh.open()
    except OSError as error:
        log.warning("Routers on this machine cannot share placement through Unix sockets: %s", error)
    else:
        process.run_in_background(repeat(mesh.connect_to_others, TICK_SECS, mesh.has_news))
    if process.settings.redis_url:
        from corral.jobs.redis_hints import RedisHints  # only those who use Redis pay for loading it

        link = RedisHints(process.settings.redis_url, process.id, sharing.receive)
        process.stack.push_async_callback(link.close)
        process.run_in_background(*link.loops())
        by_redis = link.send
    process.run_in_background(repeat(sharing.heartbeat, HEARTBEAT_SECS))
    return sharing.heard


def _socket_folder(data_dir: DataDir) -> Path:
    """Outside the data folder, since a folder with a socket in it cannot be copied whole."""
    identity = data_dir.path.stat()
    return scratch_folder() / f"corral-routers-{os.geteuid()}-{identity.st_dev}-{identity.st_ino}"
