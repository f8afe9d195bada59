"""Admitting requests with images, whose pixels take far more memory than any text."""

from collections.abc import Sequence
from dataclasses import dataclass

from corral.domain.workers import ServedModel
from corral.gateway.generating.images import ImageLoader
from corral.prompts.images.base import LoadedImage
from corral.prompts.tokenizer import Tokenizer
from corral.routing.admission import Admission
from corral.routing.legs import TensorTransport


@dataclass(frozen=True)
class ImageDesk:
    loader: ImageLoader
    admission: Admission
    transport: TensorTransport


class RequestImages:
    """One request's place at the desk, from its first fetch to its first token."""

    def __init__(self, desk: ImageDesk) -> None:
        self.desk = desk
        self._fetched: dict[str, bytes] = {}
        self._is_admitted = False

    async def load(
        self, body: bytes, model: ServedModel, tokenizer: Tokenizer, max_tiles: int | None
    ) -> Sequence[LoadedImage]:
        if not self._is_admitted:
            await self.desk.admission.enter()
            self._is_admitted = True
        return await self.desk.loader.load(body, model, tokenizer, max_tiles, self._fetched)

    def leave(self) -> None:
        if self._is_admitted:
            self._is_admitted = False
            self.desk.admission.leave()
