"""A scripted engine for deployments to start. It needs only the standard library, so that it starts at once.

Its answer is `--answer`. GET /state tells how it was started. While the file `--hold` exists, clients get no answer.
"""

import argparse
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, default=os.environ.get("PORT"))
parser.add_argument("--model", default="test-model")
parser.add_argument("--answer", default="one")
parser.add_argument("--status", type=int, default=200, help="For clients. Checks pass all the same.")
parser.add_argument("--secs", type=float, default=0, help="For clients.")
parser.add_argument("--slots", type=int, default=1000)
parser.add_argument("--hold", type=Path)
parser.add_argument("--start-after", type=Path, help="It listens only once this file exists.")
parser.add_argument("--crash", help="It prints this and exits.")
parser.add_argument("--note", action="append")
options = parser.parse_args()
slots = threading.Semaphore(options.slots)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        routes = {
            "/health": {},
            "/v1/models": {"object": "list", "data": [{"id": options.model}]},
            "/state": {"argv": sys.argv[1:], "env": dict(os.environ)},
        }
        self.respond(200 if self.path in routes else 404, routes.get(self.path, {}))

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        if "x-corral-check" not in self.headers:
            with slots:
                time.sleep(options.secs)
                while options.hold and options.hold.exists():
                    time.sleep(0.01)
            if options.status != 200:
                return self.respond(options.status, {"error": {"message": "scripted"}})
        choice = {"index": 0, "message": {"role": "assistant", "content": options.answer}, "finish_reason": "stop"}
        return self.respond(200, {"model": options.model, "choices": [choice]})

    def respond(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass


print(f"starting with the answer {options.answer}")
if options.crash:
    sys.exit(options.crash)
while options.start_after and not options.start_after.exists():
    time.sleep(0.01)
Server(("127.0.0.1", options.port), Handler).serve_forever()
