"""Pixels as the numbers that a model takes. Importing this loads NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corral.domain.images import Normalization, Pixels


def pixel_values(images: Sequence[Pixels], dtype: str) -> memoryview:
    """The images of one model, one after another, little-endian."""
    tables = _tables(images[0].normalization, dtype)
    sources = [np.frombuffer(image.data, np.uint8).reshape(image.shape[0], 3, 1, -1) for image in images]
    values = np.empty((sum(map(len, sources)), 3, images[0].frames, sources[0].shape[-1]), tables.dtype)
    start = 0
    for source in sources:
        for colour, table in enumerate(tables):
            values[start : start + len(source), colour] = table[source[:, colour]]
        start += len(source)
    return values.reshape(-1).view(np.uint8).data


def _tables(normalization: Normalization, dtype: str) -> NDArray[Any]:
    """For each colour, what each of the 256 bytes becomes."""
    if dtype == "uint8":
        return np.tile(np.arange(256, dtype=np.uint8), (3, 1))
    # The widths of these steps are those of transformers, so that the values are equal to the last bit.
    scaled = (np.arange(256) * normalization.scale).astype(np.float32)
    mean, std = (np.array(each, np.float32)[:, None] for each in (normalization.mean, normalization.std))
    exact = (scaled - mean) / std
    if dtype != "bfloat16":
        return exact.astype({"float32": "<f4", "float16": "<f2"}[dtype])
    # NumPy lacks this type. It is the upper half of a float32, rounded to the nearest, and in a tie to the even.
    bits = exact.view(np.uint32)
    rounded: NDArray[Any] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return rounded.astype("<u2")
