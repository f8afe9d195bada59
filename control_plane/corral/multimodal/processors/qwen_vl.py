"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: patches of the image at nearly its own size."""

from math import ceil, floor, sqrt

import numpy as np
from msgspec import Struct
from PIL.Image import Image, Resampling

from corral.domain.images import Pixels
from corral.multimodal.base import BadImage, Detail, ImageTokens, Processed
from corral.multimodal.processors.base import ChannelValues, Count, ProcessorConfig

_PLACEHOLDER = "<|image_pad|>"
_MAX_ASPECT_RATIO = 200


class _Area(Struct, frozen=True):
    """Both are numbers of pixels, in spite of their names."""

    shortest_edge: Count = 56 * 56
    longest_edge: Count = 28 * 28 * 1280


class QwenVl(ProcessorConfig, frozen=True, kw_only=True):
    resample: Resampling = Resampling.BICUBIC
    image_mean: ChannelValues = (0.48145466, 0.4578275, 0.40821073)
    image_std: ChannelValues = (0.26862954, 0.26130258, 0.27577711)
    size: _Area = _Area()
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    patch_size: Count = 14
    temporal_patch_size: Count = 2
    #: A token stands for a square of this many patches a side.
    merge_size: Count = 2

    @property
    def special_tokens(self) -> ImageTokens:
        return ImageTokens(_PLACEHOLDER, f"<|vision_start|>{_PLACEHOLDER}<|vision_end|>")

    def process(self, picture: Image, detail: Detail, max_tiles: int | None) -> Processed:
        """Ignores `detail` and `max_tiles`: these models have no tiles."""
        patch, merge, frames = self.patch_size, self.merge_size, self.temporal_patch_size
        columns, rows = self._tokens(*picture.size)
        resized = picture.resize((columns * merge * patch, rows * merge * patch), self.resample)
        # Reordered so that one token's patches are adjacent, and each patch is channel-first.
        patches = np.asarray(resized).reshape(rows, merge, patch, columns, merge, patch, 3)
        pixels = Pixels(
            patches.transpose(0, 3, 1, 4, 6, 2, 5).tobytes(),
            (rows * columns * merge**2, 3 * frames * patch**2),
            self.normalization,
            frames,
            grid=(1, rows * merge, columns * merge),
        )
        return Processed(pixels, _PLACEHOLDER, rows * columns)

    def _tokens(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of tokens, within the model's minimum and maximum area."""
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise BadImage(f"is {width}x{height}, over this model's maximum aspect ratio of {_MAX_ASPECT_RATIO}")
        unit = self.patch_size * self.merge_size
        min_area, max_area = self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge
        columns, rows = round(width / unit), round(height / unit)
        area = columns * rows * unit**2
        if area > max_area:
            shrink = sqrt(width * height / max_area)
            return max(floor(width / shrink / unit), 1), max(floor(height / shrink / unit), 1)
        if area < min_area:
            grow = sqrt(min_area / (width * height))
            return ceil(width * grow / unit), ceil(height * grow / unit)
        return columns, rows
