"""Claude Code and Codex, as `make test-agents` installs them, with the settings that docs/agents.md gives."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.processes import ROOT
from tests.support.programs import require_program

INSTALLED = ROOT / ".engines/agents/node_modules/.bin"
MODEL, KEY = "my-model", "made-up-key"


def documented(language, url):
    """The page's one example in that language, so that what it tells users is what is tested."""
    [block] = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/agents.md").read_text(), re.M | re.S)
    return block.replace("http://127.0.0.1:30000", url).replace("YOUR_CORRAL_KEY", KEY)


def call(name, **arguments):
    """A tool call, as the model writes it."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


class Agent:
    """A subclass names its `program` and `route`, and gives its settings and the calls that read and write a file."""

    def __init__(self, folder):
        # Not from PATH, where a developer's own copy may have another version.
        self.path = require_program(str(INSTALLED / self.program), "install npm, and run `make test-agents`")
        self.node = Path(require_program("node", "install Node.js"))
        self.folder, self.home, self.project = folder, folder / "home", folder / "project"
        for made in (self.home, self.project, folder / "tmp"):
            made.mkdir(parents=True)
        self.process = None

    def start(self, url, task):
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], f"An agent could reach the network through {interfaces}: run `make test-agents`"
        env = {"HOME": self.home, "TMPDIR": self.folder / "tmp", "PATH": f"{self.node.parent}:{os.defpath}"}
        arguments, variables = self.configure(url)
        with (self.folder / "stdout").open("w") as stdout, (self.folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [self.path, *arguments, task],
                cwd=self.project,
                env=env | variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def output(self):
        return (self.folder / "stdout").read_text() + (self.folder / "stderr").read_text()

    def finish(self):
        """Wait for it to succeed, and return its answer."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(120)
        assert self.process.returncode == 0, self.output
        return (self.folder / "stdout").read_text().strip()

    def close(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class ClaudeCode(Agent):
    program, route = "claude", "/v1/messages"

    def configure(self, url):
        variables = dict(re.findall(r"^export (\w+)=(\S+)", documented("bash", url), re.M))
        return ["--permission-mode", "acceptEdits", "--print"], variables

    def read(self, path):
        return call("Read", file_path=str(path))

    def write(self, path, text):
        return call("Write", file_path=str(path), content=text)


class Codex(Agent):
    program, route = "codex", "/v1/responses"

    def configure(self, url):
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(documented("toml", url))
        return ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"], {"CORRAL_KEY": KEY}

    def read(self, path):
        return call("exec_command", cmd=f"cat {path}")

    def write(self, path, text):
        return call("exec_command", cmd=f"cat > {path} <<'END'\n{text}END")
