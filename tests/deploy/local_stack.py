"""Runs the compose file's services as local processes: loopback ports for host names, and folders for volumes."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psycopg
from psycopg import sql

from tests.deploy.compose_file import SCRIPTS, health_command, start_order
from tests.support.ports import HeldPort
from tests.support.processes import BIN, Process, environment
from tests.support.programs import require_program
from tests.support.servers import Postgres
from tests.support.waiting import wait_for

POSTGRES_PORT = "5432"


class LocalStack:
    def __init__(self, services, folder, cleanup):
        require_program("redis-server", "install Redis (apt-get install redis-server)")
        require_program("pg_isready", "install PostgreSQL (apt-get install postgresql)")
        self.services, self.processes = services, {}
        self._folder, self._cleanup = folder, cleanup
        self._postgres = Postgres()
        cleanup.callback(self._postgres.close)
        self._has_database = False
        self.ports = {name: self._hold_port() for name in services} | {"postgres": self._postgres.port}

        (folder / "bin").mkdir()
        for name, script in SCRIPTS.items():
            (folder / "bin" / name).symlink_to(script)
        self._path = os.pathsep.join(map(str, [folder / "bin", BIN, os.environ["PATH"]]))

    def up(self):
        for wave in start_order(self.services):
            for name in wave:
                self._start(name)
            for name in wave:
                self._await(name)

    def down(self):
        for wave in reversed(start_order(self.services)):
            running = [self.processes[name] for name in wave if name in self.processes]
            for process in running:
                process.signal(signal.SIGTERM)
            for process in running:
                assert process.wait() == 0, process.output
                assert "Traceback" not in process.output, process.output

    def kill_and_replace(self, name):
        self.processes[name].kill()
        self._start(name)
        self._await(name)

    def exec(self, name, *command):
        command = [self._localize(name, word) for word in command]
        return subprocess.run(command, env=environment(self._env(name)), capture_output=True, text=True, timeout=60)

    def is_healthy(self, name):
        return self.exec(name, *health_command(self.services[name])).returncode == 0

    def volume(self, name):
        return self._folder / "volumes" / name

    def _start(self, name):
        shutil.rmtree(self._folder / "containers" / name, ignore_errors=True)  # only volumes outlive a container
        for folder in self._folders(name).values():
            folder.mkdir(parents=True, exist_ok=True)
        if name == "postgres":
            self._set_up_database()
        else:
            command = [self._localize(name, word) for word in self.services[name]["command"]]
            self.processes[name] = Process(command, self._env(name))
            self._cleanup.callback(self.processes[name].kill)

    def _await(self, name):
        process = self.processes.get(name)
        if "healthcheck" not in self.services[name]:
            assert process.wait() == 0, process.output
            return
        if "build" in self.services[name]:
            process.expect("serving ")  # each check starts a Python, so polling with them slows the start

        def healthy():
            assert process is None or process.is_running, process.output
            return self.is_healthy(name)

        wait_for(healthy, f"{name} to be healthy")

    def _set_up_database(self):
        """What the postgres image does with its variables, and only at its first start."""
        if self._has_database:
            return
        self._has_database = True
        env = self._env("postgres")
        user, password = sql.Identifier(env["POSTGRES_USER"]), Path(env["POSTGRES_PASSWORD_FILE"]).read_text().strip()
        with psycopg.connect(self._postgres.url, autocommit=True) as connection:
            connection.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(user, password))
            connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(env["POSTGRES_DB"])))
            Path(connection.execute("SHOW hba_file").fetchone()[0]).write_text("host all all all scram-sha-256\n")
            connection.execute("SELECT pg_reload_conf()")

        def needs_password():
            with suppress(psycopg.OperationalError), psycopg.connect(self._postgres.url):
                return False
            return True

        wait_for(needs_password)

    def _env(self, name):
        given = self.services[name].get("environment", {})
        env = {k: self._localize(name, v) for k, v in given.items() if v is not None}
        if "CORRAL_BOOTSTRAP_PORT" in env:
            env["CORRAL_BOOTSTRAP_PORT"] = "0"  # containers can each have the same one, and processes cannot
        return {"PATH": self._path} | env

    def _folders(self, name):
        """By the path in the container. A service reaches only the volumes that it mounts."""
        unmounted = {path: self._folder / "containers" / name / path[1:] for path in ("/data", "/models", "/secrets")}
        return unmounted | {v["target"]: self.volume(v["source"]) for v in self.services[name].get("volumes", ())}

    def _listens_on(self, name):
        """The port in the container, if others can reach it."""
        service = self.services[name]
        if name == "postgres":
            return POSTGRES_PORT
        if name == "redis":
            return service["command"][service["command"].index("--port") + 1]
        env = service.get("environment", {})
        return env["CORRAL_PORT"] if env.get("CORRAL_HOST") == "0.0.0.0" else None

    def _localize(self, name, text):
        def address(match):
            host, port = match.groups()
            target = name if host == "127.0.0.1" else host
            assert self._listens_on(target) == port, f"{name} calls {match[0]}, where nothing listens"
            return f"127.0.0.1:{self.ports[target]}"

        text = re.sub(r"(?<=[/@])([\w.-]+):(\d+)", address, text.replace("$$", "$").replace("0.0.0.0", "127.0.0.1"))
        if own_port := self._listens_on(name):
            text = re.sub(rf"(?<!\S){own_port}(?!\S)", str(self.ports[name]), text)
        for path, folder in self._folders(name).items():
            text = re.sub(rf"(?<!\S){path}\b", str(folder), text)
        return text

    def _hold_port(self):
        held = HeldPort()
        self._cleanup.callback(held.close)
        return held.port
