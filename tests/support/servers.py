"""Real PostgreSQL and Redis servers, on free ports."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psycopg
import redis

from tests.support.ports import HeldPort
from tests.support.processes import Process
from tests.support.programs import require_program
from tests.support.waiting import wait_for


class _Server:
    def __init__(self):
        self._port = HeldPort()
        self.port = self._port.port
        self._folder = Path(tempfile.mkdtemp(prefix="corral-test-"))

    def start(self):
        self._process = self._launch()

        def answers():
            assert self._process.is_running, self._process.output
            with suppress(psycopg.OperationalError, redis.ConnectionError):
                return self._ping()
            return False

        wait_for(answers, lambda: f"the server:\n{self._process.output}")

    def stop(self):
        """At once, as in a crash."""
        self._process.signal(self._crash_signal)
        self._process.wait()

    def close(self):
        self.stop()
        self._port.close()
        shutil.rmtree(self._folder)


class Postgres(_Server):
    _crash_signal = signal.SIGQUIT

    def __init__(self):
        # Debian keeps the server's programs off PATH.
        debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
        self._initdb = require_program("initdb", "install PostgreSQL (apt-get install postgresql)", also_in=debian)
        super().__init__()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        options = ["--username", "corral", "--auth", "trust", "--encoding", "UTF8", "--locale", "C", "--no-sync"]
        command = [self._initdb, self._folder, *options]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, capture_output=True)
        self.url = f"postgresql://corral@127.0.0.1:{self.port}/postgres"
        self.start()

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url.removesuffix("postgres") + name

    def _launch(self):
        options = ["-D", self._folder, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        return Process(
            [Path(self._initdb).resolve().with_name("postgres"), *options], user=self._user, cwd=self._folder
        )

    def _ping(self):
        psycopg.connect(self.url).close()
        return True


class Redis(_Server):
    _crash_signal = signal.SIGKILL

    def __init__(self):
        self._program = require_program("redis-server", "install Redis (apt-get install redis-server)")
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def _launch(self):
        return Process([self._program, "--bind", "127.0.0.1", "--port", self.port, "--save", "", "--dir", self._folder])

    def _ping(self):
        return self.client.ping()
