"""SmolVLM and Idefics3: square tiles in rows, then one tile of the whole image."""

from math import ceil

import numpy as np
from msgspec import Struct
from PIL.Image import Image, Resampling

from corral.domain.images import Pixels
from corral.multimodal.base import Detail, ImageTokens, Processed
from corral.multimodal.processors.base import ChannelValues, Count, ProcessorConfig

_PLACEHOLDER = "<image>"
_BORDER = "<fake_token_around_image>"
_GLOBAL_TILE = f"{_BORDER}<global-img>{_PLACEHOLDER}{_BORDER}"
_MAX_EDGE = 4096

Size = tuple[int, int]


class _Edge(Struct, frozen=True):
    longest_edge: Count


class Idefics3(ProcessorConfig, frozen=True, kw_only=True):
    resample: Resampling = Resampling.LANCZOS
    image_mean: ChannelValues = 0.5
    image_std: ChannelValues = 0.5
    #: The image's size before it is split.
    size: _Edge = _Edge(4 * 364)
    #: A tile's size.
    max_image_size: _Edge = _Edge(364)
    do_image_splitting: bool = True
    #: Tokens per tile.
    image_seq_len: Count = 169

    @property
    def special_tokens(self) -> ImageTokens:
        return ImageTokens(_PLACEHOLDER, _PLACEHOLDER)

    def process(self, picture: Image, detail: Detail, max_tiles: int | None) -> Processed:
        side, default_edge = self.max_image_size.longest_edge, self.size.longest_edge
        edge = self._split_edge(picture.size, detail, max_tiles)
        columns, rows = self._grid(picture.size, edge) if edge else (1, 1)
        # The reference processor resizes twice. Resizing once would give different pixels.
        picture = picture.resize(_scaled(picture.size, edge or default_edge), self.resample)
        picture = picture.resize((columns * side, rows * side), self.resample)
        tiles, layout = [], ""
        if rows * columns > 1:
            for row in range(rows):
                for column in range(columns):
                    tiles.append(picture.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
                    layout += f"{_BORDER}<row_{row + 1}_col_{column + 1}>{_PLACEHOLDER}"
                layout += "\n"
            layout += "\n"
        tiles.append(picture.resize((side, side), self.resample))
        data = b"".join(np.asarray(tile).transpose(2, 0, 1).tobytes() for tile in tiles)
        is_default = edge == default_edge or not self.do_image_splitting
        return Processed(
            Pixels(data, (len(tiles), 3, side, side), self.normalization),
            layout + _GLOBAL_TILE,
            self.image_seq_len,
            variant="" if is_default else f"split at {edge or 0}",
        )

    def _split_edge(self, size: Size, detail: Detail, max_tiles: int | None) -> int | None:
        """The longest edge at which the image is split, or None for one tile."""
        side, default_edge = self.max_image_size.longest_edge, self.size.longest_edge
        if detail == "low" or not self.do_image_splitting:
            return None
        if detail == "high":
            return default_edge
        for count in range(ceil(min(max(size), default_edge) / side), 1, -1):
            edge = min(count * side, default_edge)
            columns, rows = self._grid(size, edge)
            if max_tiles is None or columns * rows + 1 <= max_tiles:
                return edge
        return None

    def _grid(self, size: Size, edge: int) -> Size:
        """Columns and rows. The image is stretched to fill them."""
        side, scaled = self.max_image_size.longest_edge, _scaled(size, edge)
        along = ceil(max(scaled) / side)
        return _with_long_side(scaled, along, max(ceil(_short_side(scaled, along * side) / side), 1))


def _scaled(size: Size, edge: int) -> Size:
    short = _short_side(size, edge)
    size = _with_long_side(size, edge, max(short + short % 2, 1))
    if max(size) > _MAX_EDGE:
        size = _with_long_side(size, _MAX_EDGE, max(_short_side(size, _MAX_EDGE), 1))
    return size


def _short_side(size: Size, long: int) -> int:
    # Computed through the ratio, to round as the reference processor does.
    ratio = size[0] / size[1]
    return int(long / ratio if ratio >= 1 else long * ratio)


def _with_long_side(size: Size, long: int, short: int) -> Size:
    return (long, short) if size[0] >= size[1] else (short, long)
