"""A scripted OpenAI-compatible engine, for faults and for engines that need a GPU."""

import asyncio
import json
import re
import threading
from dataclasses import dataclass
from functools import cache

from aiohttp import web

from tests.support.ports import HeldPort

WORDS = ["One", " two", " three", " four"]
ANSWER = "".join(WORDS)
DONE = b"data: [DONE]\n\n"

BODY = web.RequestKey("body", bytes)
_OWN_ROUTES = {
    "vllm": {"/version": {"version": "0.11.0"}},
    "sglang": {"/server_info": {"model_path": "/weights", "version": "0.5.4", "dp_size": 2}},
    "old sglang": {"/get_server_info": {"model_path": "/weights", "version": "0.4.1", "dp_size": 1}},
    "llamacpp": {"/props": {"build_info": "b7000"}},
    "generic": {},
}


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result(30)


def chunk(text=None, finish_reason=None, index=0):
    choice = {"index": index, "delta": {"content": text} if text else {}, "finish_reason": finish_reason}
    return b"data: " + json.dumps({"choices": [choice]}, ensure_ascii=False).encode() + b"\n\n"


async def begin_stream(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    return response


def answering(status, body="scripted", **options):
    async def handler(request):
        return web.Response(status=status, text=body, **options)

    return handler


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes


class HttpEngine:
    """While `gate` is clear, a stream stops after its first word, and other requests get no answer."""

    def __init__(self, kind="generic", models=("test-model",), *, owned_by=None, api_key=None, **listening):
        self.kind, self.models, self.api_key = kind, list(models), api_key
        self.owned_by = owned_by or kind
        self.answer = ANSWER
        self.prefix, self._tls = listening.get("prefix", ""), listening.get("tls")
        self._port = HeldPort(listening.get("host", "127.0.0.1"))
        self.port, self.authority = self._port.port, self._port.authority
        self.url = f"{'https' if self._tls else 'http'}://{self.authority}{self.prefix}"
        #: Path to handler, in place of the usual one.
        self.routes = {}
        self.gate = threading.Event()
        self.gate.set()
        self.requests, self.probes, self.checks = [], [], []
        #: While this is set, Corral's checks get `answer` at once, whatever `routes` and `gate` say.
        self.passes_checks = True
        self.running = self.cancelled = 0
        self._runner = None

    def start(self):
        _run(self._start())
        return self

    def stop(self):
        """As if killed: open connections are dropped."""
        if self._runner:
            _run(self._stop())

    def close(self):
        self.stop()
        self._port.close()

    @property
    def is_up(self):
        return self._runner is not None

    def on_chat(self, handler):
        self.routes["/v1/chat/completions"] = handler

    async def crash(self, request):
        """A handler that takes the engine down, and never answers."""
        self._crashing = asyncio.create_task(self._stop())
        await asyncio.Event().wait()

    async def pass_gate(self):
        while not self.gate.is_set():
            await asyncio.sleep(0.005)

    async def _start(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._port.listener(), ssl_context=self._tls).start()

    async def _stop(self):
        runner, self._runner = self._runner, None
        if runner is None:
            return
        for site in runner.sites:
            await site.stop()
        for connection in runner.server.connections:
            if connection.transport:
                connection.transport.abort()
        await runner.cleanup()

    async def _handle(self, request):
        if not request.path.startswith(self.prefix):
            return web.Response(status=404)
        # Under /shardN, one engine stands for many.
        path = re.sub(r"^/shard\d+", "", request.path.removeprefix(self.prefix))
        received = Received(
            request.path_qs, {k.lower(): v for k, v in request.headers.items()}, await request.content.read()
        )
        request[BODY] = received.body
        is_check = "x-corral-check" in received.headers
        (self.checks if is_check else self.requests if request.method == "POST" else self.probes).append(received)
        sent_key = received.headers.get("authorization")
        if self.api_key and path != "/health" and sent_key != f"Bearer {self.api_key}":
            return web.json_response({"error": f"Incorrect key: {sent_key}"}, status=401)
        if request.method == "GET":
            return await self.routes[path](request) if path in self.routes else self._describe(path)
        if is_check and self.passes_checks:
            return self._whole_answer(json.loads(received.body)["model"])
        self.running += 1
        try:
            return await self.routes.get(path, self.complete)(request)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.running -= 1

    def _describe(self, path):
        listed = [
            {"id": name, "owned_by": self.owned_by, "root": "/weights", "max_model_len": 4096} for name in self.models
        ]
        routes = {"/health": {}, "/v1/models": {"object": "list", "data": listed}, **_OWN_ROUTES[self.kind]}
        return web.json_response(routes[path]) if path in routes else web.Response(status=404)

    def _whole_answer(self, model):
        choice = {"index": 0, "message": {"role": "assistant", "content": self.answer}, "finish_reason": "stop"}
        return web.json_response({"model": model, "choices": [choice]})

    async def complete(self, request):
        body = json.loads(request[BODY])
        if body["model"] not in self.models:
            return web.json_response({"error": {"message": "no such model here"}}, status=404)
        if not body.get("stream"):
            await self.pass_gate()
            return self._whole_answer(body["model"])
        response = await begin_stream(request)
        for word in WORDS:
            await response.write(chunk(word))
            await self.pass_gate()
        await response.write(chunk(finish_reason="stop") + DONE)
        return response
