"""A stand-in for the Hugging Face hub, on loopback, that holds one model."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = "corral/tiny"
COMMIT = "c" * 40


@dataclass
class Hub:
    env: dict[str, str] = field(default_factory=dict)  # points a worker here, with a cache of its own
    downloaded: list[str] = field(default_factory=list)
    open: threading.Event = field(default_factory=threading.Event)  # requests wait while this is clear
    asked: threading.Event = field(default_factory=threading.Event)


@contextmanager
def serve_hub(folder: Path, home: Path) -> Iterator[Hub]:
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    etags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
    hub = Hub()
    hub.open.set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            hub.asked.set()
            hub.open.wait()
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            if path.startswith(f"/api/models/{MODEL}/tree/"):
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": etags[n]} for n in files]
                self.reply(200, json.dumps(tree).encode())
            elif path.startswith(f"/api/models/{MODEL}"):
                info = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
                self.reply(200, json.dumps(info).encode())
            elif path.startswith(f"/{MODEL}/resolve/") and name in files:
                if self.command == "GET":
                    hub.downloaded.append(name)
                self.reply(200, files[name], {"ETag": etags[name], "X-Repo-Commit": COMMIT})
            else:
                self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})

        do_HEAD = do_GET

        def reply(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
            self.send_response(status)
            for header, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
                self.send_header(header, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.open.set()
            server.shutdown()
