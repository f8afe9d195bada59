"""A real nginx, with its default settings but for where it writes."""

import socket
from contextlib import suppress

from tests.support.processes import Process
from tests.support.programs import require_program
from tests.support.waiting import wait_for


class Nginx(Process):
    def __init__(self, folder, servers, port):
        """`servers` must listen on HeldPorts, with `reuseport`. `port` is one of them."""
        program = require_program("nginx", "apt-get install nginx-light", also_in=["/usr/sbin"])
        folders = "".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        # One process, so that killing it leaves none behind.
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}\n"
            f"http {{ access_log off; {folders}\n{servers} }}"
        )
        super().__init__([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"])
        wait_for(lambda: self._listens(port), lambda: f"nginx: {self.output}")

    def _listens(self, port):
        assert self.is_running, self.output
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False
