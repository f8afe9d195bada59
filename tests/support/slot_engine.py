"""A scripted engine that runs only so many requests at once, and queues the rest in order of arrival."""

import asyncio
import json

from aiohttp import web

from tests.support.http_engine import BODY, DONE, begin_stream, chunk


class Slots:
    """A request takes `secs`, and the engine's gate holds it. Each word of its prompt is a token."""

    def __init__(self, engine, count, secs=0.0, *, reports=False):
        self.engine, self.secs = engine, secs
        self._slots = asyncio.Semaphore(count)
        self.running = self.waiting = self.peak = 0
        #: The last messages of the requests, in the order that they began.
        self.begun = []
        engine.on_chat(self._chat)
        if reports:
            engine.routes["/metrics"] = self._metrics

    async def _chat(self, request):
        body = json.loads(request[BODY])
        self.waiting += 1
        self.peak = max(self.peak, self.running + self.waiting)
        try:
            await self._slots.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            return await self._answer(request, body)
        finally:
            self.running -= 1
            self._slots.release()

    async def _answer(self, request, body):
        self.begun.append(text := body["messages"][-1]["content"])
        usage = {"prompt_tokens": len(text.split()), "completion_tokens": 5}
        if body.get("stream"):
            response = await begin_stream(request)
            await response.write(chunk("Yes"))
        await asyncio.sleep(self.secs)
        await self.engine.pass_gate()
        if not body.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", "content": "Yes"}, "finish_reason": "stop"}
            return web.json_response({"model": body["model"], "choices": [choice], "usage": usage})
        await response.write(chunk(finish_reason="stop"))
        if (body.get("stream_options") or {}).get("include_usage"):
            await response.write(b"data: %b\n\n" % json.dumps({"choices": [], "usage": usage}).encode())
        await response.write(DONE)
        return response

    async def _metrics(self, request):
        counts = {"running": self.running, "waiting": self.waiting}
        return web.Response(text="".join(f"vllm:num_requests_{name} {count}\n" for name, count in counts.items()))
