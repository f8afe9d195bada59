"""Starting Corral's programs by forking a process that has done their imports, which are most of a start's time."""

import multiprocessing
import os
import re
import runpy
import signal
import subprocess
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "tests.support.preloaded"])
_READ_LATE = re.compile(r"CORRAL_.*|.*_(KEY|SECRET|URL|HOOK)")
_FORKED = (("-m", "corral"), ("-m", "corral_worker"), ("-m", "tests.workflows.crashing"))


def start(command, env, **options):
    """A fork where that makes no difference, and else a new process."""
    as_module = ["-m", "corral", *command[1:]] if Path(command[0]).name == "corral" else command[1:]
    # Libraries read some variables as they load, which a fork is too late for.
    is_usual = all(_READ_LATE.fullmatch(name) or os.environ.get(name) == value for name, value in env.items())
    if is_usual and tuple(as_module[:2]) in _FORKED:
        return Fork(as_module[1:], env, **options)
    return subprocess.Popen(command, env=env, **options)


class Fork:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, env, *, stdin, stdout, stderr, cwd=None, text=True):
        self.stdin = self.stdout = None
        with ExitStack() as childs:
            if stdin == subprocess.PIPE:
                read, write = os.pipe()
                stdin, self.stdin = childs.enter_context(os.fdopen(read)), os.fdopen(write, "w")
            else:
                stdin = childs.enter_context(Path(os.devnull).open())
            if stdout == subprocess.PIPE:
                read, write = os.pipe()
                self.stdout, stdout = os.fdopen(read), childs.enter_context(os.fdopen(write, "w"))
            # A Connection is what can carry a descriptor to the child.
            streams = [childs.enter_context(Connection(os.dup(one.fileno()))) for one in (stdin, stdout, stderr)]
            self._process = _CONTEXT.Process(target=_run, args=(arguments, env, cwd or Path.cwd(), streams))
            self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in filter(None, (self.stdin, self.stdout)):
            stream.close()
        self.wait(60)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, f"process {self.pid} is still running"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self._process.kill()


def _run(arguments, env, cwd, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True, line_buffering=True)
    # As on a terminal. A shell starts a background job with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")
