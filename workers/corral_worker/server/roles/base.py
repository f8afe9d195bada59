"""What the roles share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.errors import InvalidRequest
from corral_worker.raw import RawTensor
from corral_worker.scheduler.request import Request
from corral_worker.server.calls import Call
from corral_worker.server.embeddings import Embeddings
from corral_worker.server.images import read_pixels
from corral_worker.server.model import LoadedModel
from corral_worker.server.requests import is_slow_to_parse, parse_request
from corral_worker.server.responses import Stream
from corral_worker.server.shared_memory import SharedFiles


@dataclass(frozen=True)
class Exchange:
    """One Generate call."""

    call: Call
    message: pb.GenerateRequest
    files: SharedFiles
    write: Callable[[pb.GenerateResponse], Awaitable[None]]

    async def parse(
        self, model: LoadedModel, pixels_of: Collection[int], *, exports: bool = False
    ) -> tuple[list[Request], dict[int, RawTensor]]:
        """Its requests, and the pixels of the items with those indexes."""

        def work() -> tuple[list[Request], dict[int, RawTensor]]:
            requests = parse_request(self.message, model, exports=exports)
            if pixels_of and not model.tower:
                raise InvalidRequest("this worker is --language-only: each image needs encode_bootstrap_info")
            return requests, {index: read_pixels(self.message.mm_inputs, index, model.config) for index in pixels_of}

        self.call.record.prompt_tokens = len(self.message.tokenized.input_ids)
        (parsed,) = await self.call.wait(asyncio.to_thread(work)) if is_slow_to_parse(self.message) else [work()]
        self.files.remove()
        return parsed

    async def answer(self, stream: Stream) -> None:
        keep_stop = self.message.sampling_params.no_stop_trim
        async for response in stream.responses(chunked=self.message.stream, keep_stop=keep_stop):
            await self.write(response)


@contextlib.contextmanager
def embedding(
    embeddings: Embeddings | None, call: Call, hashes: Sequence[bytes], pixels: dict[int, RawTensor]
) -> Iterator[dict[int, asyncio.Future[RawTensor]]]:
    """Queue images for the tower, until the block ends. It empties `pixels`, so they are freed once embedded."""
    results: dict[int, asyncio.Future[RawTensor]] = {}
    try:
        for index in list(pixels):
            assert embeddings
            results[index] = embeddings.submit(hashes[index], pixels.pop(index), call.record)
        yield results
    finally:
        for result in results.values():
            result.cancel()
