"""Pixels and token ids, against transformers' processors."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from blake3 import blake3
from PIL import ExifTags, Image, ImageOps

from corral.multimodal import decoding
from corral.multimodal.decoding import decode
from corral.prompts import bundle
from tests.prompts.vision import (
    QWEN_SETTINGS,
    TILED_SETTINGS,
    noise,
    part,
    qwen_files,
    saved,
    tiled_files,
    user,
    values,
)
from tests.support.reference import SMOLVLM

SIZES = [(1, 1), (32, 32), (33, 20), (20, 47), (128, 96), (97, 131), (301, 299), (400, 3), (5, 333), (640, 480)]


def tiles_by_transformers(picture, **settings):
    from transformers import Idefics3ImageProcessorPil

    made = Idefics3ImageProcessorPil(**TILED_SETTINGS | settings)([picture], return_tensors="np")
    assert made["pixel_attention_mask"].all()
    return made["pixel_values"][0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": {"longest_edge": 75}, "resample": 2, "image_mean": [0.1, 0.4, 0.7], "image_std": [0.2, 0.3, 0.9]},
        {"do_image_splitting": False, "do_normalize": False},
    ],
)
async def test_tiles_equal_those_of_transformers(new_reader, settings):
    reader = new_reader(tiled_files(**settings))
    for size in SIZES:
        picture = noise(*size)
        for detail, changes in [("high", {}), ("low", {"do_image_splitting": False})]:
            image = await reader.image(saved(picture), detail=detail)
            assert np.array_equal(values(image), tiles_by_transformers(picture, **settings | changes)), (size, detail)


@pytest.mark.parametrize(
    ("size", "cap", "tiles", "edge"),
    [
        ((32, 32), None, 1, None),
        ((33, 10), None, 3, 64),
        ((70, 70), None, 10, 96),
        ((500, 500), None, 17, 128),
        ((500, 500), 16, 10, 96),
        ((500, 500), 5, 5, 64),
        ((500, 500), 4, 1, None),
        ((500, 20), 4, 4, 96),
        ((500, 20), 1, 1, None),
    ],
)
async def test_auto_splits_only_a_large_image_and_keeps_to_the_cap(new_reader, size, cap, tiles, edge):
    reader, picture = new_reader(), noise(*size)
    image = await reader.image(saved(picture), cap)
    assert len(image.placeholders) == tiles
    settings = {"size": {"longest_edge": edge}} if edge else {"do_image_splitting": False}
    assert np.array_equal(values(image), tiles_by_transformers(picture, **settings))
    assert len((await reader.image(saved(picture), cap, detail="high")).placeholders) >= 5


async def test_smolvlms_prompt_equals_that_of_its_own_processor(new_reader):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    files = bundle.from_hub(SMOLVLM)
    folder = snapshot_download(SMOLVLM, allow_patterns=list(bundle.FILE_NAMES))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_len=64)
    reader, pictures = new_reader(files), [noise(300, 70), noise(41, 230, "RGBA")]

    def turns(first, second):
        return [user(first, "What is it?"), {"role": "assistant", "content": "Snow."}, user("And\n", second, "\nthis?")]

    text = tokenizer.apply_chat_template(turns(*[{"type": "image"}] * 2), add_generation_prompt=True, tokenize=False)
    for detail, splits in [("high", True), ("low", False)]:
        expected = processor(text=text, images=[pictures], do_image_splitting=splits, return_tensors="np")
        prompt = await reader.prompt(*turns(*(part(saved(picture), detail=detail) for picture in pictures)))
        assert prompt.ids == expected["input_ids"][0].tolist()
        assert prompt.unexpanded_ids == tokenizer.encode(text, add_special_tokens=False)
        assert np.array_equal(values(*prompt.images), expected["pixel_values"][0])
        spans = [span for image in prompt.images for span in image.placeholders]
        assert {length for _, length in spans} == {64}
        covered = [at for offset, length in spans for at in range(offset, offset + length)]
        assert covered == [at for at, token in enumerate(prompt.ids) if token == processor.image_token_id]


@pytest.mark.parametrize("kind", QWEN_SETTINGS)
async def test_qwens_patches_and_ids_equal_those_of_transformers(new_reader, kind):
    from transformers import Qwen2VLImageProcessorPil

    reader = new_reader(qwen_files(kind))
    processor = Qwen2VLImageProcessorPil(**json.loads(json.dumps(QWEN_SETTINGS[kind])))
    pictures = [noise(*size, mode) for size, mode in zip(SIZES, ["RGB", "RGBA", "L", "P", "LA"] * 2, strict=True)]
    expected = processor(pictures, return_tensors="np")
    prompt = await reader.prompt(user(*(part(saved(picture)) for picture in pictures), "Well?"))
    assert np.array_equal(values(*prompt.images), expected["pixel_values"])
    assert [list(image.pixels.grid) for image in prompt.images] == expected["image_grid_thw"].tolist()
    counts = (expected["image_grid_thw"].prod(axis=1) // 4).tolist()
    images = "".join(f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in counts)
    assert prompt.ids == reader.tokenizer.encode(f"<|im_start|>user: {images}Well?<|im_end|>", add_special_tokens=False)
    for image, count in zip(prompt.images, counts, strict=True):
        [(offset, length)] = image.placeholders
        assert prompt.ids[offset - 1 : offset + length + 1] == [2, *[image.placeholder_token_id] * count, 3]


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("L", "JPEG", {}),
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("1", "PNG", {}),
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("P", "GIF", {"transparency": 100}),
        ("L", "PNG", {"transparency": 100}),
        ("RGBA", "WEBP", {}),
        ("RGB", "BMP", {}),
        ("CMYK", "TIFF", {}),
    ],
)
async def test_every_mode_is_converted_as_transformers_converts_it(new_reader, mode, format, options):
    file = saved(noise(70, 50, mode), format, **options)
    image = await new_reader().image(file, detail="high")
    assert image.file == file
    assert np.array_equal(values(image), tiles_by_transformers(Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(format):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        file = saved(noise(30, 20), format, exif=exif)
        picture = decode(file, 600)
        assert picture.size == ((20, 30) if 5 <= orientation <= 8 else (30, 20))
        assert picture.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(file))).tobytes()


def test_broken_exif_data_is_ignored():
    picture = noise(30, 20)
    assert decode(saved(picture, exif=b"Exif\0\0nonsense"), 600).tobytes() == picture.tobytes()


def test_sixteen_bit_grey_keeps_its_shades():
    picture = Image.fromarray(np.array([[0, 0x4000, 0x8080, 0xFFFF, 7]], np.uint16))
    assert np.asarray(decode(saved(picture, transparency=7), 5))[0, :, 0].tolist() == [0, 64, 128, 255, 255]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_its_first_frame(format):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert decode(saved(red, format, save_all=True, append_images=[blue], lossless=True), 64).tobytes() == red.tobytes()


async def test_the_hash_is_smgs_by_default_and_differs_exactly_when_the_pixels_do(new_reader):
    reader, file = new_reader(), saved(noise(200, 200))
    smgs = blake3(blake3(file).hexdigest().encode()).digest()
    assert (await reader.image(file, detail="high")).content_hash == smgs
    assert (await new_reader(qwen_files()).image(file, detail="low")).content_hash == smgs
    images = [await reader.image(file, cap, detail=d) for d in ("low", "high", "auto") for cap in (None, 1, 5, 10)]
    pairs = {(image.content_hash, image.pixels.data) for image in images}
    assert len(pairs) == len({hash for hash, _ in pairs}) == len({data for _, data in pairs}) == 4


async def test_the_cache_avoids_decoding_and_evicts_the_least_recently_used(new_reader, monkeypatch):
    decoded = []
    monkeypatch.setattr(decoding, "decode", lambda file, limit: decoded.append(file) or decode(file, limit))
    # Two tiles of this size fit in a megabyte, and three do not.
    reader = new_reader(tiled_files(max_image_size={"longest_edge": 400}), image_cache_mb=1)
    a, b, c = (saved(noise(side, side)) for side in (5, 6, 7))
    for file in (a, b, a, c, a, b):
        await reader.image(file)
    assert decoded == [a, b, c, b]
    reader.tokenizer = new_reader().tokenizer
    assert (await reader.image(a)).pixels.shape == (1, 3, 32, 32)


async def test_an_image_larger_than_the_cache_is_still_loaded(new_reader):
    file = saved(noise(9, 9))
    assert (await new_reader(image_cache_mb=0).image(file)).file == file


async def test_settings_are_found_where_newer_files_keep_them(new_reader):
    config = {"model_type": "smolvlm", "scale_factor": 2, "vision_config": {"image_size": 48, "patch_size": 8}}
    nested = {"image_processor": {"max_image_size": {"longest_edge": 48, "height": None}, "image_mean": None}}
    changes = {"config.json": json.dumps(config).encode(), "processor_config.json": json.dumps(nested).encode()}
    image = await new_reader(tiled_files() | changes).image(saved(noise(9, 9)))
    assert (image.pixels.shape, image.placeholders[0].length) == ((1, 3, 48, 48), 9)


def test_a_router_starts_without_numpy_and_pillow():
    modules = "corral.app.wiring, corral.gateway.generation.images, corral.engines.media.packer"
    code = f"import sys, {modules}; print(sorted({{'numpy', 'PIL'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
