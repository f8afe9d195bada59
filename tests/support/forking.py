"""Starting `corral` by forking a process that has done its imports, which are most of a start's time."""

import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "corral.app.cli", "corral.app.serving", "corral.jobs.redis_link", "psycopg"])


class Fork:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, command, env, cwd, log_path):
        self._process = _CONTEXT.Process(target=_run, args=(command, env, cwd, log_path))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, f"process {self.pid} is still running"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _run(command, env, cwd, log_path):
    from corral.app.cli import main

    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
        stream.reconfigure(write_through=True, line_buffering=True)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    main(command[1:], prog_name="corral")
