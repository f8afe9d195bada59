"""The data folder: the database, the secret key, and a lock file for each process that uses them."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from corral.domain.errors import StartupError

DATABASE_FILE, SECRET_KEY_FILE = "corral.db", "secret.key"


class DataDir:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.database = self.path / DATABASE_FILE
        self.processes = self.path / "processes"
        #: The pid files of the programs that exec steps are running.
        self.hook_pids = self.path / "hook-pids"
        self.logs = self.path / "logs"
        #: What identifies the process of each local replica, and their logs.
        self.replicas, self.replica_logs = self.path / "replicas", self.logs / "replicas"
        with self.reporting_errors():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.processes.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()

    def secret_key(self) -> str:
        path = self.path / SECRET_KEY_FILE
        with self.reporting_errors():
            if not path.exists():
                with tempfile.NamedTemporaryFile("w", dir=self.path) as draft, suppress(FileExistsError):
                    print(secrets.token_urlsafe(32), file=draft, flush=True)
                    os.fsync(draft.fileno())
                    # link() is atomic and fails if the file exists, so two starting processes agree on one key.
                    os.link(draft.name, path)
            return path.read_text(errors="replace").strip()

    @contextmanager
    def exclusive(self, command: str) -> Iterator[None]:
        with self.reporting_errors():
            file = (self.path / f"{command}.lock").open("w")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"Another `corral {command}` is using {self.path}. Stop it, or pass another --data-dir"
                raise StartupError(message) from None
            yield

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            message = f"Cannot write to the data folder {self.path}: {cause}. Pass another --data-dir"
            raise StartupError(message) from None
