"""A TCP proxy on loopback whose open connections can be made to go silent, as after a NAT or firewall change."""

import asyncio
import ctypes
import socket
import struct
import threading

_SO_ATTACH_FILTER = 26
#: A socket filter of one instruction, which keeps no packet.
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))


class DarkLink:
    """Forwards to `port`. With `bytes_per_sec`, what goes to that port goes no faster."""

    def __init__(self, port, bytes_per_sec=None):
        self._target, self._bytes_per_sec = port, bytes_per_sec
        #: How many connections it has taken. `open` has those that are left.
        self.accepted = 0
        self.open, self._dark, self._tasks = set(), set(), set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=1024))
        self.port = self._server.sockets[0].getsockname()[1]
        self.authority = f"127.0.0.1:{self.port}"

    def go_dark(self, drop_packets=False):
        """Open connections carry nothing more, either way. New ones work.

        The client's packets are still acknowledged, and when it closes a connection, so does the link. With
        `drop_packets` (Linux only) they are not, so the server's side stays open.
        """
        self._run(self._go_dark(drop_packets))

    def close(self):
        if not self._loop.is_closed():
            self._run(self._close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _go_dark(self, drop_packets):
        # A connection that the kernel has accepted is open too, and takes a few turns of the loop to show.
        for _ in range(5):
            await asyncio.sleep(0)
        self._dark |= self.open
        for client in self.open:
            if drop_packets and not client.is_closing():
                program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
                client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)

    async def _close(self):
        self._server.close()
        for client in self.open:
            client.transport.abort()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, client):
        self.accepted += 1
        self.open.add(client)
        self._spawn(self._forward(reader, client))

    def _spawn(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _forward(self, from_client, client):
        server = None
        try:
            from_server, server = await asyncio.open_connection("127.0.0.1", self._target)
            self._spawn(self._answer(from_server, client))
            while data := await from_client.read(16 << 10):
                if client not in self._dark:
                    server.write(data)
                    await server.drain()
                    if self._bytes_per_sec:
                        await asyncio.sleep(len(data) / self._bytes_per_sec)
        except OSError:
            pass
        finally:
            self.open.discard(client)
            self._dark.discard(client)
            client.close()
            if server:
                server.close()

    async def _answer(self, from_server, client):
        try:
            while (data := await from_server.read(64 << 10)) and not client.is_closing():
                if client not in self._dark:
                    client.write(data)
                    await client.drain()
        except OSError:
            pass
        if client not in self._dark:
            client.close()
