"""The whole of a request."""

from corral_worker.errors import InvalidRequest
from corral_worker.server.embeddings import Embeddings
from corral_worker.server.model import LoadedModel
from corral_worker.server.roles.base import Exchange, embedding
from corral_worker.server.streams import Streams


class Regular:
    def __init__(self, model: LoadedModel, streams: Streams, embeddings: Embeddings | None) -> None:
        self._model = model
        self._streams = streams
        self._embeddings = embeddings

    async def generate(self, exchange: Exchange) -> None:
        call, message = exchange.call, exchange.message
        for field in ("kv_bootstrap_info", "encode_bootstrap_info"):
            if message.HasField(field):
                raise InvalidRequest(f"a regular worker takes no {field}; see --role")
        requests, pixels = await exchange.parse(self._model, range(len(message.mm_inputs.items)))
        images = requests[0].images
        with embedding(self._embeddings, call, [image.hash for image in images], pixels) as results:
            for image, embedded in zip(images, await call.wait(*results.values()), strict=True):
                image.embedding = embedded
        with self._streams.open(call, requests) as stream:
            await exchange.answer(stream)
