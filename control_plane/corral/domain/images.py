"""A prompt's images, and the limits on them."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class ImageSettings:
    #: Per request.
    max_images: int = 16
    max_image_bytes: int = 20 << 20
    max_image_pixels: int = 64_000_000
    image_fetch_timeout_secs: float = 10.0
    allow_private_image_urls: bool = False
    image_cache_mb: int = 256


@dataclass(frozen=True)
class Normalization:
    """A model sees `(byte * scale - mean) / std`, with a mean and a standard deviation per channel."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Pixels:
    """A vision encoder's input, kept as bytes since normalizing makes it two to eight times as large."""

    #: uint8 values, laid out as [tiles or patches, 3 channels, pixels].
    data: bytes = field(repr=False)
    #: The shape of the normalized tensor.
    shape: tuple[int, ...]
    normalization: Normalization
    #: Times that each channel is repeated: Qwen takes an image as a video of identical frames.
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
    #: The original file.
    file: bytes = field(repr=False)
    pixels: Pixels
    placeholder_token_id: int
    #: Where the prompt has runs of that token: one for each tile, or one for all the patches.
    placeholders: tuple[Span, ...]
