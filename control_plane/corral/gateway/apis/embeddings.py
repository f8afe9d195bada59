"""/v1/embeddings"""

import asyncio
import base64
import struct
import uuid
from array import array
from typing import Literal

import msgspec
from msgspec import Struct

from corral.dispatch.attempt import Attempt
from corral.dispatch.concurrency import run_all
from corral.domain.engine_errors import Unsupported
from corral.gateway.apis.base import Api, BodyDecoder
from corral.gateway.generation.prompts import Preprocessor, split_prompts
from corral.gateway.generation.request import PromptField, TokenCount

_CALLS_AT_ONCE = 64


class EmbeddingRequest(Struct):
    input: PromptField
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: TokenCount | None = None
    add_special_tokens: bool = True


_DECODER = BodyDecoder(EmbeddingRequest, {"cache_salt": (), "truncate_prompt_tokens": ()})


class EmbeddingsApi(Api):
    prompt_field = "input"

    async def serve_grpc(self, attempt: Attempt) -> None:
        leg, preprocessor = attempt.answering, await self.preprocessor(attempt.selection.config)
        request, inputs = await self.request.compute(_prepare, self.request.body, preprocessor)
        slots = asyncio.Semaphore(_CALLS_AT_ONCE)

        async def embed_one(index: int, ids: "array[int]") -> msgspec.Raw:
            async with slots:
                vector = await leg.engine.embed(f"embd-{uuid.uuid4().hex}", ids.tolist(), leg.metadata)
            if request.dimensions not in (None, len(vector)):
                raise Unsupported(
                    f"Over gRPC, embeddings cannot be cut from their {len(vector)} dimensions", param="dimensions"
                )
            as_text = request.encoding_format == "base64"
            written = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() if as_text else vector
            # Encoded now: as floats a batch takes twice the memory, and encoding it whole would stall others.
            return msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": index, "embedding": written}))

        leg.mark_sent()
        data = await run_all([embed_one(index, ids) for index, ids in enumerate(inputs)])
        attempt.mark_answered()
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, inputs)))
        attempt.context.prompt_tokens, attempt.context.has_usage = usage["prompt_tokens"], True
        await self.respond_json(
            attempt, {"object": "list", "model": preprocessor.model.id, "data": data, "usage": usage}
        )


def _prepare(body: bytes, preprocessor: Preprocessor) -> tuple[EmbeddingRequest, list["array[int]"]]:
    request = _DECODER.decode(body)
    given = split_prompts(request.input, "input")
    inputs = []
    for ids in preprocessor.encode_each(given, "input", special=request.add_special_tokens):
        preprocessor.fit(ids, "input", 0)
        inputs.append(ids)
    return request, inputs
