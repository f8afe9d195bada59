"""Images as they stand in a prompt, and the limits on them."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class ImageSettings:
    #: In one request.
    max_images: int = 16
    max_image_bytes: int = 20 << 20
    max_image_pixels: int = 64_000_000
    image_fetch_timeout_secs: float = 10.0
    allow_private_image_urls: bool = False
    image_cache_mb: int = 256


@dataclass(frozen=True)
class Normalization:
    """A model sees `(byte * scale - mean) / std`, with a mean and a deviation for each colour."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Pixels:
    """A vision tower's input before it is normalized, which makes it two to eight times as large."""

    #: One byte a value, as [tiles or patches, 3 colours, the rest].
    data: bytes = field(repr=False)
    #: Of the tensor that the model takes.
    shape: tuple[int, ...]
    normalization: Normalization
    #: How often each colour's values are repeated: Qwen takes an image as a video that stands still.
    frames: int = 1
    #: Patches in time, height and width. None for a model that takes tiles.
    grid: tuple[int, int, int] | None = None


class Span(NamedTuple):
    offset: int
    length: int


@dataclass(frozen=True)
class Image:
    #: 32 bytes. For one model, equal hashes mean equal pixels.
    content_hash: bytes
    #: As the client gave it.
    file: bytes = field(repr=False)
    pixels: Pixels
    placeholder_token_id: int
    #: Where the prompt has runs of that token: one for each tile, or one for all the patches.
    placeholders: tuple[Span, ...]
