"""The data folder: the database, the secret key, and a lock file for each process that uses them."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from corral.domain.errors import StartupError


class DataDir:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.database = self.path / "corral.db"
        self._processes = self.path / "processes"
        with self._explained():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._processes.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()

    def secret_key(self) -> str:
        path = self.path / "secret.key"
        with self._explained():
            if not path.exists():
                with tempfile.NamedTemporaryFile("w", dir=self.path) as draft, suppress(FileExistsError):
                    print(secrets.token_urlsafe(32), file=draft, flush=True)
                    os.fsync(draft.fileno())
                    # It appears whole, and the first of two starting processes wins.
                    os.link(draft.name, path)
            return path.read_text(errors="replace").strip()

    @contextmanager
    def presence(self, process_id: str) -> Iterator[None]:
        """Hold a lock while this process lives. The kernel lets go of it however the process ends."""
        draft = self._processes / f"{process_id}.new"
        with self._explained():
            file = draft.open("w")
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.rename(draft.with_suffix(".lock"))
            yield

    def dead_processes(self, suspects: Iterable[str]) -> list[str]:
        """Those of the suspects, and of the lock files' owners, that hold no lock."""
        known = {*suspects, *(path.stem for path in self._processes.glob("*.lock"))}
        return [process_id for process_id in known if not self._is_alive(process_id)]

    def forget_process(self, process_id: str) -> None:
        (self._processes / f"{process_id}.lock").unlink(missing_ok=True)

    @contextmanager
    def exclusive(self, command: str) -> Iterator[None]:
        with self._explained():
            file = (self.path / f"{command}.lock").open("w")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"Another `corral {command}` is using {self.path}. Stop it, or pass another --data-dir"
                raise StartupError(message) from None
            yield

    def _is_alive(self, process_id: str) -> bool:
        try:
            with (self._processes / f"{process_id}.lock").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise StartupError(
                f"Cannot write to the data folder {self.path}: {cause}. Pass another --data-dir"
            ) from None
