"""Does to the compose file's services what Compose would, with buildah. docs/compose.md lists the differences."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tests.deploy.compose_file import health_command, seconds, start_order
from tests.images.building import BUILDAH, buildah
from tests.support.processes import Process
from tests.support.programs import require_program
from tests.support.waiting import wait_for


class Container:
    """One run of a service. What it writes outside its volumes is gone when it is removed."""

    def __init__(self, image, options):
        self._name = buildah("from", "--pull-never", "--http-proxy=false", image)
        # Through `env`, since buildah itself finds no program that a mount brings.
        self._run = [*BUILDAH, "run", "--isolation", "chroot", "--no-hosts", *options, "--", self._name, "env"]
        self.process = None

    def copy_owner_and_mode(self, path, volume):
        """As Docker does for an empty volume."""
        folder = Path(buildah("mount", self._name) + path)
        if folder.exists() and not any(volume.iterdir()):
            os.chown(volume, folder.stat().st_uid, folder.stat().st_gid)
            shutil.copymode(folder, volume)

    def start(self, command):
        config = json.loads(buildah("inspect", self._name))["OCIv1"]["config"]
        self.process = Process([*self._run, *(command or config["Cmd"])])

    def exec(self, *command):
        return subprocess.run([*self._run, *command], stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def output_of(self, *command):
        result = self.exec(*command)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def signal(self, number):
        """To the command itself: buildah answers a signal by killing it."""
        if not self.process.is_running:
            return
        children = psutil.Process(self.process.pid).children(recursive=True)
        next(child for child in children if not child.cmdline()[0].startswith("buildah")).send_signal(number)

    def remove(self):
        if self.process and self.process.is_running:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
        buildah("rm", self._name)


class Project:
    """It must run in a private network: the services bind all interfaces."""

    def __init__(self, services, base, folder):
        self.services, self.containers = _with_distinct_ports(services), {}
        self._base, self._folder = base, folder
        # Not 127.0.0.1, so that a server which listens only there cannot be reached by name, as under Docker.
        self._addresses = {name: f"127.0.1.{number}" for number, name in enumerate(services, 1)}
        hosts = [f"{address} {name} {name}-host\n" for name, address in self._addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))

    def create(self):
        for wave in start_order(self.services):
            for name in wave:
                self._create(name)

    def up(self):
        for wave in start_order(self.services):
            self._start(wave)

    def stop_all(self):
        for wave in reversed(start_order(self.services)):
            self.stop(*wave)

    def stop(self, *names):
        """Each must exit with 0 before Compose would kill it."""
        for name in names:
            # The postgres image names its own stop signal.
            self.containers[name].signal(signal.SIGINT if name == "postgres" else signal.SIGTERM)
        for name in names:
            process = self.containers[name].process
            assert process.popen.wait(seconds(self.services[name].get("stop_grace_period", "10s"))) == 0, process.output
            assert "Traceback" not in process.output, process.output

    def replace(self, name):
        self.containers.pop(name).remove()
        self._create(name)
        self._start([name])

    def close(self):
        for name, container in self.containers.items():
            if container.process:
                print(f"--- {name}\n{container.process.output}")  # pytest shows it after a failure
            container.remove()

    def is_healthy(self, name):
        return self.containers[name].exec(*map(_unescaped, health_command(self.services[name]))).returncode == 0

    def url(self, name):
        """Where Docker would forward the service's published port."""
        (port,) = self.services[name]["ports"]
        return f"http://{self._addresses[name]}:{port['target']}"

    def volume(self, name):
        folder = self._folder / "volumes" / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _create(self, name):
        service = self.services[name]
        options = [f"--hostname={name}-host", f"--volume={self._folder / 'hosts'}:/etc/hosts:ro"]
        options += [f"--env={key}={text}" for key, text in service.get("environment", {}).items() if text is not None]
        if "user" in service:
            options.append(f"--user={service['user']}")
        for mount in service["volumes"]:
            mode = "ro" if mount.get("read_only") else "rw"
            options.append(f"--volume={self.volume(mount['source'])}:{mount['target']}:{mode}")
        if "build" in service:
            self.containers[name] = Container(service["build"]["target"], options)
        else:
            self.containers[name] = Container(self._base, options + _this_machines_programs())
        for mount in service["volumes"]:
            self.containers[name].copy_owner_and_mode(mount["target"], self.volume(mount["source"]))

    def _start(self, names):
        for name in names:
            command = ["/postgres.sh"] if name == "postgres" else self.services[name].get("command", ())
            self.containers[name].start(list(map(_unescaped, command)))
        for name in names:
            self._await(name)

    def _await(self, name):
        process = self.containers[name].process
        if "healthcheck" not in self.services[name]:
            assert process.wait() == 0, process.output
            return
        if "build" in self.services[name]:
            process.expect("serving ", timeout=300)  # each check starts a Python, so polling with them slows the start

        def healthy():
            assert process.is_running, process.output
            return self.is_healthy(name)

        wait_for(healthy, lambda: f"{name} to be healthy:\n{process.output}")


def _this_machines_programs():
    """Options that make the base stand in for the postgres and redis images."""
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    initdb = require_program("initdb", "install PostgreSQL (apt-get install postgresql)", also_in=debian)
    require_program("redis-server", "install Redis (apt-get install redis-server)")
    folders = [folder for folder in ("/bin", "/lib", "/lib64", "/usr") if Path(folder).exists()]
    return [
        *(f"--volume={folder}:{folder}:ro" for folder in folders),
        f"--volume={Path(__file__).with_name('postgres.sh')}:/postgres.sh:ro",
        f"--env=PATH={Path(initdb).resolve().parent}:/usr/local/bin:/usr/bin:/bin",
    ]


def _with_distinct_ports(services):
    """The services share one network, so one whose port is taken gets the next free one."""
    moved, taken = dict(services), set()
    for name, service in services.items():
        if port := service.get("environment", {}).get("CORRAL_PORT"):
            free = next(number for number in range(int(port), 65536) if number not in taken)
            taken.add(free)
            # Its own settings, health check and published port, but not the address of another service.
            own = rf'("CORRAL_PORT": "|"target": |//127\.0\.0\.1:|//{name}:){port}\b'
            moved[name] = json.loads(re.sub(own, rf"\g<1>{free}", json.dumps(service)))
    return moved


def _unescaped(word):
    return word.replace("$$", "$")
