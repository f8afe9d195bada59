"""The roles of disaggregated serving: encode sends embeddings to prefill, and prefill sends KV to decode."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from grpc import StatusCode
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_encoder_pb2 import EncodeRequest

from corral_common.logs import fields
from corral_worker.disaggregation.base import Payload
from corral_worker.disaggregation.payloads import kv_bytes, pack_embedding, pack_kv, unpack_embedding, unpack_kv
from corral_worker.disaggregation.rooms import Room
from corral_worker.engine.request import Image, Request
from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.multimodal.inputs import parse_images, read_pixels
from corral_worker.raw import RawTensor
from corral_worker.rpc.call import Call
from corral_worker.server.context import RequestContext, RequestError
from corral_worker.server.handoff import RemoteRoom, open_room, send
from corral_worker.server.responses import ResponseStream
from corral_worker.server.worker import Worker

log = logging.getLogger(__name__)

_background_tasks: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references


class EncodeWorker(Worker):
    async def generate(self, ctx: RequestContext, message: pb.GenerateRequest, call: Call) -> None:
        raise RequestError(StatusCode.UNIMPLEMENTED, "an encode worker does not serve Generate")

    async def encode(self, ctx: RequestContext, message: EncodeRequest) -> None:
        """Returns once the image is queued. A task sends the embedding, and keeps the request admitted until then."""
        assert self._encoder and self._sender
        with contextlib.ExitStack() as resources:
            resources.enter_context(self._tracker.admit(ctx))
            if len(message.mm_inputs.items) != 1 or len(message.items) != 1:
                raise InvalidRequest("an Encode needs exactly one item in mm_inputs, and its bootstrap_room in items")
            ((image, pixels),) = await ctx.gather(asyncio.to_thread(self._parse_image, message))
            room = resources.enter_context(open_room(ctx, self._sender, message.items[0].bootstrap_room))
            embedding = self._encoder.submit(image.hash, pixels, ctx.record)
            resources.callback(embedding.cancel)
            task = asyncio.create_task(self._send_embedding(ctx, resources.pop_all(), room, image, embedding))
        _background_tasks.add(task)
        task.add_done_callback(_background_tasks.remove)

    def _parse_image(self, message: EncodeRequest) -> tuple[Image, RawTensor]:
        (image,) = parse_images(message.mm_inputs, self.model.config, prompt=None)
        return image, read_pixels(message.mm_inputs, 0, self.model.config)

    async def _send_embedding(
        self,
        ctx: RequestContext,
        resources: contextlib.ExitStack,
        room: Room,
        image: Image,
        embedding: Awaitable[RawTensor],
    ) -> None:
        async def compute() -> Payload:
            return pack_embedding(self.model, image, await embedding)

        try:
            with resources:
                await send(ctx, room, compute, "prefill")
        except (RequestError, MemoryError):
            pass  # Encode has returned already, and the prefill worker gets the error through the room
        except Exception:
            log.exception("cannot encode an image", extra=fields(request_id=ctx.client_request_id))


class PrefillWorker(Worker):
    async def generate(self, ctx: RequestContext, message: pb.GenerateRequest, call: Call) -> None:
        assert self._sender
        with self._tracker.admit(ctx):
            if not message.HasField("kv_bootstrap_info"):
                raise InvalidRequest("a prefill worker needs kv_bootstrap_info, and a decode worker to take its KV")
            encoder_rooms = _parse_encoder_rooms(message)
            local_images = [index for index in range(len(message.mm_inputs.items)) if index not in encoder_rooms]
            (request,), pixels = await self._parse(ctx, message, local_images)
            self._check_buffer(request)
            with open_room(ctx, self._sender, message.kv_bootstrap_info.bootstrap_room) as room:
                await send(ctx, room, partial(self._compute_kv, ctx, request, pixels, encoder_rooms), "decode")
            ctx.complete()
            complete = pb.GenerateComplete(
                finish_reason="length", prompt_tokens=len(request.prompt), cached_tokens=request.cached_tokens
            )
            call.send(pb.GenerateResponse(request_id=request.id, complete=complete))

    async def _compute_kv(
        self, ctx: RequestContext, request: Request, pixels: dict[int, RawTensor], encoder_rooms: dict[int, RemoteRoom]
    ) -> Payload:
        assert self.engine and self._receiver
        # Fetch even the images that the prefix cache covers: it frees their rooms, and the prefix may be evicted.
        remote: dict[int, Callable[[], Awaitable[RawTensor]]] = {
            index: partial(
                room.receive, ctx, self._receiver, partial(unpack_embedding, self.model, request.images[index])
            )
            for index, room in encoder_rooms.items()
        }
        await self._embed_images(ctx, request.images, pixels, remote)
        host_kv = await self.engine.prefill(ctx, request)
        self._check_buffer(request)
        return pack_kv(self.model, request, host_kv)

    def _check_buffer(self, request: Request) -> None:
        """Refuses rather than waits. Waiting could deadlock with a decode worker that has reserved space for it."""
        assert self._sender
        held = self._sender.rooms.bytes_held
        if held and held + kv_bytes(self.model, request) > self.buffer.size:
            raise QueueFull(f"the transfer buffer is full: {held >> 20} MiB of KV wait for decode workers")


class DecodeWorker(Worker):
    async def generate(self, ctx: RequestContext, message: pb.GenerateRequest, call: Call) -> None:
        assert self.engine
        with self._tracker.admit(ctx, message.sampling_params.n or 1):
            if not message.HasField("kv_bootstrap_info"):
                raise InvalidRequest("a decode worker needs kv_bootstrap_info, and a prefill worker to send it KV")
            room = RemoteRoom.parse("prefill", "kv_bootstrap_info", message.kv_bootstrap_info)
            requests, _ = await self._parse(ctx, message, local_images=())
            with self.buffer.reserve(kv_bytes(self.model, requests[0])) as reservation:
                await ctx.gather(reservation)
                await self._receive_kv(ctx, room, requests)
                # By the first token, the KV has moved from the buffer into the cache.
                release = partial(self.buffer.release, reservation)
                await self.engine.generate(ctx, ResponseStream(message, requests, call), on_first_token=release)

    async def _receive_kv(self, ctx: RequestContext, room: RemoteRoom, requests: Sequence[Request]) -> None:
        assert self._receiver
        unpack = partial(unpack_kv, self.model, requests[0])
        ((host_kv, cached_tokens),) = await ctx.gather(room.receive(ctx, self._receiver, unpack))
        for request in requests:
            request.remote_prefill, request.host_kv, request.cached_tokens = True, host_kv, cached_tokens


WORKERS = {"regular": Worker, "encode": EncodeWorker, "prefill": PrefillWorker, "decode": DecodeWorker}


def _parse_encoder_rooms(message: pb.GenerateRequest) -> dict[int, RemoteRoom]:
    rooms = {}
    for info in message.encode_bootstrap_info.items:
        if info.item_index >= len(message.mm_inputs.items) or info.item_index in rooms:
            raise InvalidRequest(f"encode_bootstrap_info's item_index {info.item_index} is repeated or out of range")
        rooms[info.item_index] = RemoteRoom.parse("encode", "encode_bootstrap_info", info)
    return rooms
