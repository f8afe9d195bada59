"""Messages between routers on one machine. Each listens on a Unix socket in one folder, and finds the others' there."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from corral.transport.frames import Frames

# A router that is this far behind gets nothing more until it has caught up.
_MAX_UNSENT_BYTES = 16 << 20
_SUFFIX = ".sock"


class Mesh:
    def __init__(
        self,
        folder: Path,
        own_id: str,
        on_message: Callable[[bytes], None],
        on_joined: Callable[[], None],
        on_left: Callable[[str], None],
    ) -> None:
        self._folder, self._own_id = folder, own_id
        self._on_message, self._on_joined, self._on_left = on_message, on_joined, on_left
        self._outgoing: dict[str, Frames] = {}
        self._incoming: set[Frames] = set()
        self._server: asyncio.Server | None = None
        self._descriptor = -1
        #: Set when a router has connected, which may be a new one.
        self.has_news = asyncio.Event()

    async def open(self) -> None:
        """Raises OSError where the folder cannot hold a socket."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if (found := os.fstat(self._descriptor)).st_uid != os.geteuid() or found.st_mode & 0o077:
            raise PermissionError(f"{self._folder} is open to another user")
        listener = socket.socket(socket.AF_UNIX)
        try:
            # Others delete a socket that refuses them, so it gets its name only once it listens.
            listener.bind(self._path(draft := f"{self._own_id}.new"))
            listener.listen(256)
            (self._folder / draft).rename(self._folder / (self._own_id + _SUFFIX))
        except OSError:
            listener.close()
            raise
        self._server = await asyncio.get_running_loop().create_unix_server(self._accept, sock=listener)

    async def connect_to_others(self) -> None:
        for peer_id in {path.stem for path in self._folder.glob(f"*{_SUFFIX}")} - {self._own_id, *self._outgoing}:
            frames = Frames(self._on_message, partial(self._forget, peer_id))
            try:
                await asyncio.get_running_loop().create_unix_connection(lambda: frames, self._path(peer_id + _SUFFIX))  # noqa: B023
            except ConnectionRefusedError:
                self._delete(peer_id)
            except OSError:
                continue
            else:
                self._outgoing[peer_id] = frames
                self._on_joined()

    def send(self, message: bytes, to: str | None = None) -> bool:
        """To all, unless one is named. Returns whether that one is here."""
        for peer_id, frames in self._outgoing.items():
            if to in (None, peer_id) and frames.unsent_bytes < _MAX_UNSENT_BYTES:
                frames.send(message)
        return to in self._outgoing

    def close(self) -> None:
        self._delete(self._own_id)
        if self._server:
            self._server.close()
        for frames in (*self._outgoing.values(), *self._incoming):
            frames.close()
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _accept(self) -> Frames:
        frames = Frames(self._on_message, lambda: self._incoming.discard(frames))
        self._incoming.add(frames)
        self.has_news.set()
        return frames

    def _forget(self, peer_id: str) -> None:
        self._outgoing.pop(peer_id, None)
        self._on_left(peer_id)

    def _delete(self, peer_id: str) -> None:
        with suppress(OSError):
            (self._folder / (peer_id + _SUFFIX)).unlink()

    def _path(self, name: str) -> str:
        """A socket's path may have only 107 bytes, and the folder's may be longer."""
        return f"/proc/self/fd/{self._descriptor}/{name}"
