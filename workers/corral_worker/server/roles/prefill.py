"""From a prompt, and its images' embeddings, to the KV that a decode worker takes."""

from collections.abc import Awaitable
from functools import partial

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.raw import RawTensor
from corral_worker.scheduler.request import Request
from corral_worker.server.calls import Call
from corral_worker.server.embeddings import Embeddings
from corral_worker.server.model import LoadedModel
from corral_worker.server.roles.base import Exchange, embedding
from corral_worker.server.roles.parcels import kv_bytes, pack_kv, unpack_embedding
from corral_worker.server.roles.rooms import RemoteRoom, hand_over, open_room
from corral_worker.server.streams import Streams
from corral_worker.transfer.base import Parcel, Receiver, Source


class Prefill:
    def __init__(
        self,
        model: LoadedModel,
        streams: Streams,
        embeddings: Embeddings | None,
        source: Source,
        receiver: Receiver,
        buffer_bytes: int,
    ) -> None:
        self._model = model
        self._streams = streams
        self._embeddings = embeddings
        self._source = source
        self._receiver = receiver
        self._buffer_bytes = buffer_bytes

    async def generate(self, exchange: Exchange) -> None:
        call, message = exchange.call, exchange.message
        if not message.HasField("kv_bootstrap_info"):
            raise InvalidRequest("a prefill worker needs kv_bootstrap_info, and a decode worker to take its KV")
        remote = _encoders_rooms(message)
        local = [index for index in range(len(message.mm_inputs.items)) if index not in remote]
        (request,), pixels = await exchange.parse(self._model, local, exports=True)
        self._check_buffer(request)

        async def make() -> Parcel:
            await self._embed(call, request, pixels, remote)
            saved = await self._streams.export(call, request)
            self._check_buffer(request)
            return pack_kv(self._model, request, saved)

        with open_room(self._source, message.kv_bootstrap_info.bootstrap_room, call) as room:
            await hand_over(call, room, make, "decode")
        call.complete()
        complete = pb.GenerateComplete(
            finish_reason="length", prompt_tokens=len(request.prompt), cached_tokens=request.cached_tokens
        )
        await exchange.write(pb.GenerateResponse(request_id=request.id, complete=complete))

    async def _embed(
        self, call: Call, request: Request, pixels: dict[int, RawTensor], remote: dict[int, RemoteRoom]
    ) -> None:
        """Also the images that the prefix cache has: that frees their rooms, and they may be evicted meanwhile."""
        images = request.images
        with embedding(self._embeddings, call, [image.hash for image in images], pixels) as local:
            pending: dict[int, Awaitable[RawTensor]] = dict(local)
            for index, room in remote.items():
                pending[index] = room.claim(self._receiver, call, partial(unpack_embedding, self._model, images[index]))
            for index, embedded in zip(pending, await call.wait(*pending.values()), strict=True):
                images[index].embedding = embedded

    def _check_buffer(self, request: Request) -> None:
        """It refuses and never waits: a decode worker may be keeping its own buffer for this very request."""
        held = self._source.bytes_held
        if held and held + kv_bytes(self._model, request) > self._buffer_bytes:
            raise QueueFull(f"the transfer buffer is full: {held >> 20} MiB of KV wait for decode workers")


def _encoders_rooms(message: pb.GenerateRequest) -> dict[int, RemoteRoom]:
    rooms = {}
    for info in message.encode_bootstrap_info.items:
        if info.item_index >= len(message.mm_inputs.items) or info.item_index in rooms:
            raise InvalidRequest(f"encode_bootstrap_info has item_index {info.item_index} twice, or for no item")
        rooms[info.item_index] = RemoteRoom.parse("encode", "encode_bootstrap_info", info)
    return rooms
