"""A server that operators' hooks and notifications are sent to."""

import asyncio
import json

from aiohttp import web

from tests.support.http_engine import HttpEngine
from tests.support.waiting import wait_for


class Receiver(HttpEngine):
    """It answers with each of `replies` in turn, and then with `status`. While `gate` is clear, it does not answer."""

    def __init__(self, path="/hook"):
        super().__init__()
        self.replies, self.status = [], 200
        self.routes[path] = self._reply
        self.hook = self.url + path

    @property
    def bodies(self):
        return [json.loads(request.body) for request in self.requests]

    @property
    def keys(self):
        return [request.headers["idempotency-key"] for request in self.requests]

    def wait_bodies(self, count):
        wait_for(lambda: len(self.requests) >= count, lambda: f"{count} calls, with {self.bodies}")
        return self.bodies

    async def _reply(self, request):
        await self.pass_gate()
        reply = self.replies.pop(0) if self.replies else {"status": self.status}
        return await reply(request) if asyncio.iscoroutinefunction(reply) else web.Response(**reply)
