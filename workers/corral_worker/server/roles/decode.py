"""From a prefill worker's KV to the answer, its first token included."""

from collections.abc import Sequence
from functools import partial

from corral_worker.errors import InvalidRequest
from corral_worker.scheduler.request import Request
from corral_worker.server.calls import Call
from corral_worker.server.model import LoadedModel
from corral_worker.server.roles.base import Exchange
from corral_worker.server.roles.budget import Budget
from corral_worker.server.roles.parcels import kv_bytes, unpack_kv
from corral_worker.server.roles.rooms import RemoteRoom
from corral_worker.server.streams import Streams
from corral_worker.transfer.base import Receiver


class Decode:
    def __init__(self, model: LoadedModel, streams: Streams, receiver: Receiver, buffer: Budget) -> None:
        self._model = model
        self._streams = streams
        self._receiver = receiver
        self._buffer = buffer

    async def generate(self, exchange: Exchange) -> None:
        call, message = exchange.call, exchange.message
        if not message.HasField("kv_bootstrap_info"):
            raise InvalidRequest("a decode worker needs kv_bootstrap_info, and a prefill worker to compute its prompt")
        room = RemoteRoom.parse("prefill", "kv_bootstrap_info", message.kv_bootstrap_info)
        requests, _ = await exchange.parse(self._model, pixels_of=())
        # The KV is in the buffer until it is in the cache, which the first token shows.
        with self._buffer.share(kv_bytes(self._model, requests[0])) as share:
            await call.wait(share)
            await self._import(call, room, requests)
            with self._streams.open(call, requests, on_token=partial(self._buffer.release, share)) as stream:
                await exchange.answer(stream)

    async def _import(self, call: Call, room: RemoteRoom, requests: Sequence[Request]) -> None:
        unpack = partial(unpack_kv, self._model, requests[0])
        ((saved, cached_tokens),) = await call.wait(room.claim(self._receiver, call, unpack))
        for request in requests:
            request.is_imported, request.saved, request.cached_tokens = True, saved, cached_tokens
