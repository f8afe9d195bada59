"""A loaded model that serves requests. `Worker` is the regular role; `roles` overrides it for the others."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace

from grpc import StatusCode
from smg_grpc_proto.generated.tokenspeed_encoder_pb2 import EncodeRequest
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2 import GenerateRequest

from corral_protos.worker_admin_pb2 import Holdings
from corral_worker.disaggregation.buffer import TransferBuffer
from corral_worker.disaggregation.receiver import Receiver
from corral_worker.disaggregation.sender import Sender
from corral_worker.engine.engine import Load
from corral_worker.engine.model import LoadedModel
from corral_worker.engine.request import Image, Request
from corral_worker.errors import InvalidRequest
from corral_worker.kernels import PAGE_SIZE
from corral_worker.multimodal.encoder import ImageEncoder
from corral_worker.multimodal.inputs import read_pixels
from corral_worker.process import available_memory
from corral_worker.raw import RawTensor
from corral_worker.rpc.call import Call
from corral_worker.server.context import RequestContext, RequestError, RequestTracker
from corral_worker.server.engine_client import EngineClient
from corral_worker.server.parsing import is_slow_to_parse, parse_request
from corral_worker.server.responses import ResponseStream
from corral_worker.settings import Settings

MIN_DEFAULT_BUFFER_BYTES = 1 << 30
# A host may have several workers, and a GPU's cache can be larger than all of its memory.
MAX_DEFAULT_BUFFER_SHARE = 0.25


def default_buffer_bytes(cache_bytes: int) -> int:
    return min(max(cache_bytes, MIN_DEFAULT_BUFFER_BYTES), int(available_memory() * MAX_DEFAULT_BUFFER_SHARE))


class Worker:
    def __init__(
        self,
        settings: Settings,
        model: LoadedModel,
        tracker: RequestTracker,
        sender: Sender | None,
        receiver: Receiver | None,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        """Encode and prefill workers have a `sender`. Prefill and decode workers have a `receiver`.

        `on_failure` is called if the vision tower can no longer be used.
        """
        self.settings = settings
        self.model = model
        self.engine = EngineClient(model.engine) if model.engine else None
        self._encoder = (
            ImageEncoder(model.tower, settings.embedding_cache_mb << 20, on_failure) if model.tower else None
        )
        self._tracker = tracker
        self._sender = sender
        self._receiver = receiver
        buffer_bytes = (settings.transfer_buffer_mb or 0) << 20
        self.buffer = TransferBuffer(buffer_bytes or default_buffer_bytes(model.cache_bytes))

    async def generate(self, ctx: RequestContext, message: GenerateRequest, call: Call) -> None:
        assert self.engine
        with self._tracker.admit(ctx, message.sampling_params.n or 1):
            for field in ("kv_bootstrap_info", "encode_bootstrap_info"):
                if message.HasField(field):
                    raise InvalidRequest(f"a regular worker does not accept {field}; see --role")
            requests, pixels = await self._parse(ctx, message, local_images=range(len(message.mm_inputs.items)))
            await self._embed_images(ctx, requests[0].images, pixels, remote={})
            await self.engine.generate(ctx, ResponseStream(message, requests, call))

    async def encode(self, ctx: RequestContext, message: EncodeRequest) -> None:
        raise RequestError(StatusCode.UNIMPLEMENTED, f"a {self.settings.role} worker does not serve Encode")

    def flush_caches(self) -> None:
        if self._encoder:
            self._encoder.flush()
        if self.engine:
            self.engine.flush_cache()

    def load(self) -> Load:
        """Every admitted request that is not running counts as waiting, also for an image or for another worker."""
        admitted, engine = self._tracker.unfinished, self.model.engine
        load = engine.load() if engine else Load(running=1 if admitted and self._queued_pixel_bytes() else 0)
        return replace(load, waiting=admitted - load.running)

    def holdings(self) -> Holdings:
        load = self.load()
        rooms, outgoing_bytes = (len(self._sender.rooms), self._sender.rooms.bytes_held) if self._sender else (0, 0)
        return Holdings(
            pages=load.used_tokens // PAGE_SIZE,
            rooms=rooms,
            running=load.running,
            waiting=load.waiting,
            buffered_bytes=self._queued_pixel_bytes() + outgoing_bytes + self.buffer.used,
        )

    async def _parse(
        self, ctx: RequestContext, message: GenerateRequest, local_images: Collection[int]
    ) -> tuple[list[Request], dict[int, RawTensor]]:
        """Returns the engine's requests, and the pixels of the images at the indexes in `local_images`."""

        def parse() -> tuple[list[Request], dict[int, RawTensor]]:
            requests = parse_request(message, self.model, prefill_only=self.settings.role == "prefill")
            if local_images and not self._encoder:
                raise InvalidRequest("this worker is --language-only: each image needs encode_bootstrap_info")
            return requests, {index: read_pixels(message.mm_inputs, index, self.model.config) for index in local_images}

        ctx.record.prompt_tokens = len(message.tokenized.input_ids)
        (parsed,) = await ctx.gather(asyncio.to_thread(parse)) if is_slow_to_parse(message) else [parse()]
        ctx.shm_files.remove()
        return parsed

    async def _embed_images(
        self,
        ctx: RequestContext,
        images: Sequence[Image],
        pixels: dict[int, RawTensor],
        remote: Mapping[int, Callable[[], Awaitable[RawTensor]]],
    ) -> None:
        """Set each image's embedding, from its `pixels` or its `remote` fetch. Empties `pixels`, to free them early."""
        pending: dict[int, Awaitable[RawTensor]] = {}
        with contextlib.ExitStack() as queued:
            for index in list(pixels):
                assert self._encoder
                pending[index] = future = self._encoder.submit(images[index].hash, pixels.pop(index), ctx.record)
                queued.callback(future.cancel)
            pending |= {index: fetch() for index, fetch in remote.items()}
            for index, embedding in zip(pending, await ctx.gather(*pending.values()), strict=True):
                images[index].embedding = embedding

    def _queued_pixel_bytes(self) -> int:
        return self._encoder.queued_bytes if self._encoder else 0
