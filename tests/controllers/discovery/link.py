"""A way to a server that a test can cut, which is much quicker than restarting the server."""

import asyncio
import threading
from contextlib import suppress

from tests.support.ports import HeldPort


class Link:
    def __init__(self, target_port):
        self._target_port, self._held = target_port, HeldPort()
        self.port = self._held.port
        self._writers, self._is_up = [], True
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._server = self._run(asyncio.start_server(self._relay, sock=self._held.listener()))

    def cut(self):
        self._run(self._cut())

    def mend(self):
        self._is_up = True

    def close(self):
        self.cut()
        self._loop.call_soon_threadsafe(self._server.close)
        self._held.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _cut(self):
        self._is_up = False
        while self._writers:
            self._writers.pop().transport.abort()

    async def _relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        self._writers += [writer, far_writer]
        if not self._is_up:
            await self._cut()
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65_536):
            writer.write(data)
    writer.close()
