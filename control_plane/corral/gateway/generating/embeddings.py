"""/v1/embeddings"""

import asyncio
import base64
import struct
import uuid
from array import array
from typing import Literal

import msgspec
from msgspec import Struct

from corral.engines.base import Unsupported
from corral.engines.grpc import GrpcEngine
from corral.gateway.generating.fields import TokenCount, refuse_fields
from corral.gateway.generating.prompts import PromptField, PromptReader, split_prompts
from corral.gateway.inference import Attempt
from corral.gateway.request import decode_body
from corral.routing.tasks import run_all

_CALLS_AT_ONCE = 64


class EmbeddingRequest(Struct):
    input: PromptField
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: TokenCount | None = None
    add_special_tokens: bool = True


async def embed(attempt: Attempt, engine: GrpcEngine) -> None:
    reader = await attempt.prompt_reader()
    request, inputs = await attempt.inference.compute(_prepare, attempt.request.body, reader)
    slots = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def embed_one(index: int, ids: "array[int]") -> msgspec.Raw:
        async with slots:
            vector = await engine.embed(f"embd-{uuid.uuid4().hex}", ids.tolist(), attempt.leg.context)
        if request.dimensions not in (None, len(vector)):
            raise Unsupported(
                f"Over gRPC, embeddings cannot be cut from their {len(vector)} dimensions", param="dimensions"
            )
        as_text = request.encoding_format == "base64"
        written = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() if as_text else vector
        # Written now: as floats a batch takes twice the memory, and writing it at once would stall other requests.
        return msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": index, "embedding": written}))

    attempt.leg.mark_sent()
    data = await run_all([embed_one(index, ids) for index, ids in enumerate(inputs)])
    attempt.leg.mark_answered()
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, inputs)))
    attempt.trail.prompt_tokens = usage["prompt_tokens"]
    await attempt.respond_json({"object": "list", "model": reader.model.id, "data": data, "usage": usage})


def _prepare(body: bytes, reader: PromptReader) -> tuple[EmbeddingRequest, list["array[int]"]]:
    refuse_fields(body, {"truncate_prompt_tokens": ()})
    request = decode_body(body, EmbeddingRequest)
    given = split_prompts(request.input, "input")
    inputs = []
    for ids in reader.encode_each(given, "input", special=request.add_special_tokens):
        reader.fit(ids, "input", 0)
        inputs.append(ids)
    return request, inputs
