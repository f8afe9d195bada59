"""Real PostgreSQL and Redis servers, on free ports."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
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
        self._paused = []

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
        self.resume()
        self._process.wait()

    def pause(self):
        """Stop all its processes. The kernel still accepts connections, and acknowledges what is sent."""
        server = psutil.Process(self._process.pid)
        self._suspend([server])
        wait_for(lambda: server.status() == psutil.STATUS_STOPPED)  # or it could start one more
        self._suspend(server.children(recursive=True))

    def resume(self):
        while self._paused:
            with suppress(psutil.NoSuchProcess):
                self._paused.pop().resume()

    def _suspend(self, processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                self._paused.append(process)

    def close(self):
        self.stop()
        self._port.close()
        shutil.rmtree(self._folder)


class Postgres(_Server):
    _crash_signal = signal.SIGQUIT

    def __init__(self, standby_of=None):
        # Debian keeps the server's programs off PATH.
        debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
        self._initdb = require_program("initdb", "install PostgreSQL (apt-get install postgresql)", also_in=debian)
        super().__init__()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        options = ["--username", "corral", "--auth", "trust", "--encoding", "UTF8", "--locale", "C", "--no-sync"]
        command = [self._initdb, self._folder, *options]
        if standby_of:
            options = ["--write-recovery-conf", "--checkpoint", "fast", "--no-sync"]
            command = [self.program("pg_basebackup"), "--dbname", standby_of.url, "--pgdata", self._folder, *options]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, capture_output=True)
        self.url = f"postgresql://corral@127.0.0.1:{self.port}/postgres"
        self.start()

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url.removesuffix("postgres") + name

    def program(self, name):
        return Path(self._initdb).resolve().with_name(name)

    def execute(self, *statements):
        """The last statement's rows."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursors = [connection.execute(statement) for statement in statements]
            return cursors[-1].fetchall()

    def pause_sessions(self):
        """Stop the processes behind its open connections, until `resume`. New connections work."""
        clients = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid != pg_backend_pid()"
        pids = {pid for (pid,) in self.execute(clients)}
        self._suspend([child for child in psutil.Process(self._process.pid).children() if child.pid in pids])

    def _launch(self):
        options = ["-D", self._folder, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        return Process([self.program("postgres"), *options], user=self._user, cwd=self._folder)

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
