"""A receiver's kept connections to senders. Each carries one transfer at a time."""

import asyncio
from collections import defaultdict

from corral_protos.transfer_pb2 import SourceMessage
from corral_worker.disaggregation.links import KEPT_OPENING, KeptConnection
from corral_worker.sockets import connect

#: A sender waits twice as long before it closes one.
IDLE_SECS = 60.0
MAX_IDLE_PER_SENDER = 64

SenderConnection = KeptConnection[SourceMessage]
_Address = tuple[str, int]


class ConnectionPool:
    def __init__(self, peer_timeout_secs: float) -> None:
        self._peer_timeout_secs = peer_timeout_secs
        self._idle: defaultdict[_Address, dict[SenderConnection, asyncio.TimerHandle]] = defaultdict(dict)

    def take_idle(self, address: _Address) -> SenderConnection | None:
        """The sender may have closed it since."""
        if address not in self._idle:
            return None
        connection = next(reversed(self._idle[address]))
        self._forget(address, connection)
        return connection

    async def open(self, address: _Address) -> SenderConnection | None:
        """None if the sender is of a release that has only gRPC."""
        async with asyncio.timeout(self._peer_timeout_secs):
            connection = KeptConnection(await connect(*address), SourceMessage, self._peer_timeout_secs)
        try:
            await connection.write(then=KEPT_OPENING)
            await connection.read()
        except BaseException as error:
            connection.socket.close()
            if isinstance(error, ConnectionError):
                return None
            raise
        return connection

    def keep(self, address: _Address, connection: SenderConnection) -> None:
        if len(self._idle[address]) >= MAX_IDLE_PER_SENDER:
            connection.socket.close()
        else:
            timer = asyncio.get_running_loop().call_later(IDLE_SECS, self._close, address, connection)
            self._idle[address][connection] = timer

    def close(self) -> None:
        for address, connections in list(self._idle.items()):
            for connection in list(connections):
                self._close(address, connection)

    def _close(self, address: _Address, connection: SenderConnection) -> None:
        self._forget(address, connection)
        connection.socket.close()

    def _forget(self, address: _Address, connection: SenderConnection) -> None:
        self._idle[address].pop(connection).cancel()
        if not self._idle[address]:
            del self._idle[address]
