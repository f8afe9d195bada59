"""/v1/responses for a scripted HTTP engine. Like a real one, it knows only the responses that it made itself."""

import json
import uuid

from aiohttp import web

from tests.support.http_engine import BODY, begin_stream


def serve_responses(engine):
    """`engine.responses` has the bytes that it sent, by id."""
    engine.responses = {}

    async def handler(request):
        asked = json.loads(request[BODY])
        if (previous := asked.get("previous_response_id")) and previous not in engine.responses:
            return web.json_response({"error": {"message": "no such response"}}, status=404)
        part = {"type": "output_text", "text": engine.answer, "annotations": []}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
        head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "previous_response_id": previous}
        whole = head | {"status": "completed", "output": [message]}
        if not asked.get("stream"):
            engine.responses[head["id"]] = json.dumps(whole).encode()
            return web.Response(body=engine.responses[head["id"]], content_type="application/json")
        events = [
            {"type": "response.created", "response": head | {"status": "in_progress", "output": []}},
            {"type": "response.output_text.delta", "delta": engine.answer},
            {"type": "response.completed", "response": whole},
        ]
        written = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]
        engine.responses[head["id"]] = b"".join(written)
        response = await begin_stream(request)
        for event in written:
            await response.write(event)
        return response

    engine.routes["/v1/responses"] = handler
    return engine
