"""Serves TokenSpeed engines with SmolLM2's tokenizer, at a steady pace. Arguments: engines, seconds between tokens."""

import asyncio
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import uvloop
from huggingface_hub import snapshot_download

from benchmarks.routing.chats import MODEL, WORDS
from benchmarks.routing.engines.pacing import paced
from tests.support.grpc_engine import GrpcEngine
from tests.support.grpc_engine.base import SERVER_OPTIONS
from tests.support.reference import SMOLLM


async def serve(folder: str, interval: float) -> tuple[str, grpc.aio.Server]:
    """The tests' scripted engine, but for Generate, where that one takes a thread and keeps every request."""
    engine = GrpcEngine(folder, MODEL)
    # With a local folder, SMG has no reason to ask the hub.
    engine.tokenizer_path, engine.context_length, engine.dp_size = folder, 8192, 1
    ids = [engine.tokenizer.encode(word, add_special_tokens=False).ids for word in WORDS]

    async def generate(request: Any, context: Any) -> AsyncIterator[Any]:
        tokens, reply = request.sampling_params.max_new_tokens, engine.pb.GenerateResponse
        counts = {"prompt_tokens": len(request.tokenized.input_ids)}
        async for index in paced(tokens, interval):
            token, counts["completion_tokens"] = ids[index % len(ids)], index + 1
            yield reply(request_id=request.request_id, chunk={"token_ids": token, **counts})
        yield reply(request_id=request.request_id, complete={"output_ids": token, "finish_reason": "length", **counts})

    engine.Generate = generate
    server = grpc.aio.server(ThreadPoolExecutor(2), options=SERVER_OPTIONS)
    engine.add_service(server)
    server.add_insecure_port(engine.authority)
    await server.start()
    return engine.url, server


async def main(count: int, interval: float) -> None:
    folder = snapshot_download(SMOLLM, allow_patterns=["config.json", "tokenizer*.json"])
    servers = dict([await serve(folder, interval) for _ in range(count)])
    print("engines:", *servers)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), float(sys.argv[2])))
