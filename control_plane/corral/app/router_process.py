"""The program of each process that a supervisor starts for `--router-processes`."""

import asyncio
import socket
import sys
from contextlib import AsyncExitStack, suppress
from typing import Any

import uvloop

from corral.app.http_server import serve_http
from corral.app.processes.counters import HEARTBEAT_SECS, Column, Counters
from corral.app.processes.member import Member
from corral.app.serving import interruptible_start, open_plane, prepare_process
from corral.domain.errors import CorralError, StartupError
from corral.jobs.periodic import repeat


async def _run(row: int, processes: int, channel: int, listening: int, memory: int) -> int:
    member, listener = Member(row, Counters(memory, processes)), socket.socket(fileno=listening)
    await member.channel.open(socket.socket(fileno=channel))
    # Without its supervisor, it finishes its open requests and leaves the port to the next server.
    orphaned = asyncio.create_task(member.channel.closed.wait())
    orphaned.add_done_callback(lambda _: member.stopping.set())
    either: list[asyncio.Future[Any]] = [member.settings, orphaned]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if orphaned.done():
        return 0
    prepare_process(settings := member.settings.result())
    async with AsyncExitStack() as stack:
        try:
            with interruptible_start(then=member.stopping.set):
                plane, tls = await open_plane(stack, settings, listener, member=member)
        except (StartupError, CorralError) as error:
            member.channel.tell("failed", str(error))
            return 1
        gateway = plane.app.gateway
        assert gateway
        member.open_requests = lambda: gateway.open_requests
        await member.heartbeat()
        stack.callback(asyncio.create_task(repeat(member.heartbeat, HEARTBEAT_SECS)).cancel)
        member.set(Column.IS_SERVING, True)
        await plane.fleet.feed.current()  # a sibling may have just told a client of a change
        member.channel.tell("ready")
        await serve_http(settings, plane, listener, tls, member.stopping, member.aborting)
    return 0


if __name__ == "__main__":
    with suppress(asyncio.CancelledError):
        sys.exit(uvloop.run(_run(*map(int, sys.argv[1:]))))
