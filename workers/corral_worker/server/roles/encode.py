"""From an image's pixels to its embedding, which a prefill worker takes."""

import asyncio
import contextlib
import logging

from smg_grpc_proto.generated.tokenspeed_encoder_pb2 import EncodeRequest

from corral_common.logs import fields
from corral_worker.errors import InvalidRequest
from corral_worker.raw import RawTensor
from corral_worker.scheduler.request import Image
from corral_worker.server.calls import Call, CallFailed, Calls
from corral_worker.server.embeddings import Embeddings
from corral_worker.server.images import parse_images, read_pixels
from corral_worker.server.model import LoadedModel
from corral_worker.server.roles.base import embedding
from corral_worker.server.roles.parcels import pack_embedding
from corral_worker.server.roles.rooms import hand_over, open_room
from corral_worker.server.trail import Trail
from corral_worker.transfer.base import Parcel, Room, Source

log = logging.getLogger(__name__)


class Encode:
    def __init__(self, model: LoadedModel, calls: Calls, embeddings: Embeddings, source: Source) -> None:
        self._model = model
        self._calls = calls
        self._embeddings = embeddings
        self._source = source
        self._tasks: set[asyncio.Task[None]] = set()

    async def accept(self, message: EncodeRequest, trail: Trail) -> None:
        """Return once it is queued. Its call stays open until its room has ended."""
        with contextlib.ExitStack() as held:
            call = held.enter_context(self._calls.open(message.request_id, 1, trail))
            if len(message.mm_inputs.items) != 1 or len(message.items) != 1:
                raise InvalidRequest("an Encode needs exactly one item in mm_inputs, and its bootstrap_room in items")
            ((image, pixels),) = await call.wait(asyncio.to_thread(self._parse, message))
            room = held.enter_context(open_room(self._source, message.items[0].bootstrap_room, call))
            result = held.enter_context(embedding(self._embeddings, call, [image.hash], {0: pixels}))[0]
            task = asyncio.create_task(self._finish(held.pop_all(), call, room, image, result))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    def _parse(self, message: EncodeRequest) -> tuple[Image, RawTensor]:
        (image,) = parse_images(message.mm_inputs, self._model.config, prompt=None)
        return image, read_pixels(message.mm_inputs, 0, self._model.config)

    async def _finish(
        self, held: contextlib.ExitStack, call: Call, room: Room, image: Image, result: asyncio.Future[RawTensor]
    ) -> None:
        async def make() -> Parcel:
            return pack_embedding(self._model, image, await result)

        try:
            with held:
                await hand_over(call, room, make, "prefill")
        except CallFailed:
            pass  # the room has told the prefill worker, and the router's call is long answered
        except Exception:
            log.exception("cannot encode an image", extra=fields(request_id=call.trail.request_id))
