"""Decoding an image file to RGB, with its EXIF orientation applied."""

import io
import logging
import warnings
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.Image import Transpose

from corral.multimodal.base import BadImage

# An allow-list: Pillow reads dozens more formats, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# Resizing also takes memory in proportion to a side's length, which the pixel limit does not bound.
_MAX_SIDE_PIXELS = 65_535
# Each scan of a progressive JPEG is a pass over all its pixels, and may take only a few bytes. Encoders write ten.
_MAX_JPEG_SCANS = 500
_TRANSPOSE_BY_ORIENTATION = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}

# A bad file is reported to the client, and must not fill the router's log.
warnings.filterwarnings("ignore", module=r"PIL\.")
logging.getLogger("PIL").setLevel(logging.CRITICAL)


def decode(file: bytes, max_pixels: int) -> Image.Image:
    """An animation yields its first frame."""
    try:
        picture = Image.open(io.BytesIO(file), formats=_FORMATS)
        _check_size(*picture.size, max_pixels)
        if picture.format in ("JPEG", "MPO") and file.count(b"\xff\xda") > _MAX_JPEG_SCANS:
            raise BadImage(f"has more than {_MAX_JPEG_SCANS} scans")
        picture.load()
        transpose = _exif_transpose(picture)
        return _rgb(picture) if transpose is None else _rgb(picture).transpose(transpose)
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("is corrupt, or not a PNG, JPEG, WebP, GIF, BMP or TIFF file") from None
    except Image.DecompressionBombError:
        raise BadImage("has too many pixels to be decoded", "image_too_large") from None
    except Exception as error:  # decoders fail in many ways
        raise BadImage(f"is corrupt: {str(error)[:200]}") from None


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        limit = f"{max_pixels} pixels (--max-image-pixels)"
    elif max(width, height) > _MAX_SIDE_PIXELS:
        limit = f"{_MAX_SIDE_PIXELS} pixels a side"
    else:
        return
    raise BadImage(f"is {width}x{height}, over the limit of {limit}", "image_too_large")


def _exif_transpose(picture: Image.Image) -> Transpose | None:
    with suppress(Exception):  # broken metadata does not spoil the pixels
        return _TRANSPOSE_BY_ORIENTATION.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, which leaves nearly all of it white.
        values = np.asarray(picture)
        grey = (values.clip(0, 65_535) >> 8).astype(np.uint8)
        if "transparency" in picture.info:
            grey[values == picture.info["transparency"]] = 255
        picture = Image.fromarray(grey)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
