"""Scripted engines that are slow enough to be caught in the middle of a request, and that record each one."""

import asyncio
import json
import threading
import time
from contextlib import suppress

from aiohttp import web

from tests.support.dark_link import DarkLink
from tests.support.grpc_engine.vllm import Vllm
from tests.support.http_engine import ANSWER, BODY, DONE, WORDS, HttpEngine, begin_stream, chunk

POISON = "poison"
_ANSWER_SECS = 0.3


class _Faulty:
    """Corral reaches the engine through a link that can go dark."""

    def __init__(self, ledger, engine, model, scheme):
        self.model, self.is_up = model, True
        self._ledger, self._engine, self._serving = ledger, engine.start(), model
        self._link = DarkLink(engine.port)
        self._lock = threading.Lock()
        self.url = f"{scheme}://{self._link.authority}"

    def __repr__(self):
        return self.url

    def crash(self):
        with self._lock:
            if self.is_up:
                with self._ledger.during(self._ledger.deaths, self):
                    self._engine.stop()
                self.is_up = False

    def restart(self, model=None):
        with self._lock:
            self._serving = self._engine.model = model or self.model
            self._engine.models = [self._serving]
            self._engine.start()
            self.is_up = True

    def go_dark(self, drop_packets):
        with self._ledger.during(self._ledger.darkenings, self):
            self._link.go_dark(drop_packets)

    def close(self):
        self._link.close()
        self._engine.close()

    def _arrive(self, request_id):
        arrival = self._ledger.arrive(request_id, self)
        if request_id.startswith(POISON):
            threading.Thread(target=self.crash).start()
        return arrival


class FaultyHttp(_Faulty):
    def __init__(self, ledger, model):
        engine = HttpEngine(models=[model])
        engine.on_chat(self._chat)
        super().__init__(ledger, engine, model, "http")

    async def _chat(self, request):
        with suppress(ConnectionResetError):
            return await self._answer(request)
        return web.Response()

    async def _answer(self, request):
        self._engine.requests.clear()  # or a long run would keep them all
        body = json.loads(request[BODY])
        if body["model"] != self._serving:
            return web.Response(status=404)
        arrival = self._arrive(request.headers["x-request-id"])
        try:
            if arrival.request_id.startswith(POISON):
                await asyncio.Event().wait()
            response = await begin_stream(request) if body.get("stream") else None
            for word in WORDS:
                if response is not None:
                    await response.write(chunk(word))
                await asyncio.sleep(_ANSWER_SECS / len(WORDS))
        finally:
            arrival.end()
        if response is None:
            return web.json_response({"choices": [{"message": {"content": ANSWER}, "finish_reason": "stop"}]})
        await response.write(chunk(finish_reason="stop") + DONE)
        return response


class FaultyGrpc(_Faulty):
    def __init__(self, ledger, model, tokenizer_folder):
        engine = Vllm(tokenizer_folder, model)
        engine.answer, engine.chunk_size = ANSWER, len(ANSWER) // len(WORDS)
        self._all_outputs, engine._outputs = engine._outputs, self._outputs
        super().__init__(ledger, engine, model, "grpc")

    def _outputs(self, call):
        arrival = self._arrive(dict(call.context.invocation_metadata())["x-request-id"])
        if self._serving != self.model:
            self._ledger.wrong_model.append(arrival)
        try:
            while arrival.request_id.startswith(POISON) and call.context.is_active():
                time.sleep(0.01)
            for output in self._all_outputs(call):
                time.sleep(_ANSWER_SECS / len(WORDS))
                if output.finish:
                    arrival.end()
                yield output
        finally:
            arrival.end()
