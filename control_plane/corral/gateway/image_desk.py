"""Admitting requests with images, whose pixels take far more memory than any text."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from corral.domain.errors import InvalidRequest
from corral.domain.images import Image
from corral.domain.workers import ServedModel
from corral.gateway.generating.images import ImageLoader
from corral.gateway.memory import RequestMemory
from corral.prompts.images.base import LoadedImage
from corral.prompts.tokenizer import Tokenizer
from corral.routing.admission import Admission
from corral.routing.grpc_legs import TensorTransport

_MOST_COPIES = 256


@dataclass(frozen=True)
class ImageDesk:
    loader: ImageLoader
    admission: Admission
    transport: TensorTransport
    message_mb: int

    def check_copies(self, images: Sequence[Image], choices: int) -> None:
        """Each choice sends the pixels again, and together they may take no more than one message may."""
        megabytes = choices * sum(4 * prod(image.pixels.shape) for image in images) >> 20
        if choices > 1 and (megabytes >= self.message_mb or choices * len(images) > _MOST_COPIES):
            message = (
                f"Each of the {choices} choices needs its own copy of the images, {megabytes} MiB in all. A request "
                f"may have {_MOST_COPIES} copies, of under {self.message_mb} MiB (--grpc-max-message-mb)"
            )
            raise InvalidRequest(message, code="request_too_large", param="n")


class RequestImages:
    """Holds an image slot from when the files are fetched until the first token. A slow URL holds none."""

    def __init__(self, desk: ImageDesk, memory: RequestMemory) -> None:
        self.desk = desk
        self._memory = memory
        self._fetched: dict[str, bytes] = {}
        self._is_admitted = False

    async def load(
        self, body: bytes, model: ServedModel, tokenizer: Tokenizer, max_tiles: int | None
    ) -> Sequence[LoadedImage]:
        loader = self.desk.loader
        return await loader.load(body, model, tokenizer, max_tiles, self._fetched, self._memory.add, self._enter)

    async def _enter(self) -> None:
        if not self._is_admitted:
            await self.desk.admission.enter()
            self._is_admitted = True

    def leave(self) -> None:
        if self._is_admitted:
            self._is_admitted = False
            self.desk.admission.leave()
