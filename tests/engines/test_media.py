"""Each engine's form of a request's images, and the files in shared memory."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from smg_grpc_proto.generated import common_pb2

from corral.domain.engine_errors import Unsupported
from corral.domain.images import Image, Normalization, Pixels, Span
from corral.engines.adapters.sglang import sglang_inputs
from corral.engines.adapters.tokenspeed import tokenspeed_inputs
from corral.engines.adapters.vllm import vllm_inputs
from corral.engines.media import shared
from corral.engines.media.packer import Packer
from corral.engines.media.shared import remove_orphans
from corral_common import shm

NORMALIZATION = Normalization(1 / 255, (0.48, 0.45, 0.4), (0.26, 0.25, 0.27))
TOKEN = 7


def image_of(data, shape, spans, **fields):
    pixels = Pixels(data.astype(np.uint8).tobytes(), shape, NORMALIZATION, **fields)
    return Image(bytes([spans[0][0]]) * 32, b"file", pixels, TOKEN, tuple(Span(*span) for span in spans))


def tiled(*offsets, side=16):
    shape = (len(offsets), 3, side, side)
    return image_of(np.arange(np.prod(shape)) + offsets[0], shape, [(offset, 4) for offset in offsets])


def patched(offset, rows, columns):
    count = rows * columns
    data = np.arange(count * 3 * 4) + offset
    return image_of(data, (count, 3 * 2 * 4), [(offset, count // 4)], frames=2, grid=(1, rows, columns))


TILED, PATCHED = [tiled(2, 8, 15), tiled(30)], [patched(3, 6, 8), patched(20, 2, 2)]
LARGE = [tiled(1, side=128)]


def normalized(*images):
    def one(pixels):
        values = np.frombuffer(pixels.data, np.uint8).reshape(pixels.shape[0], 3, 1, -1).repeat(pixels.frames, axis=2)
        mean, std = (np.reshape(each, (3, 1, 1)) for each in (NORMALIZATION.mean, NORMALIZATION.std))
        return ((values / 255 - mean) / std).reshape(pixels.shape)

    return pytest.approx(np.concatenate([one(image.pixels) for image in images]), abs=1e-5)


def array(tensor):
    return np.frombuffer(tensor.data if hasattr(tensor, "data") else tensor.inline, tensor.dtype).reshape(tensor.shape)


def sides(message):
    return {name: (tensor.dtype, array(tensor).tolist()) for name, tensor in message.model_specific_tensors.items()}


def ranges(placeholders):
    return [(one.offset, one.length) for one in placeholders]


def inline(dtype="float32"):
    return Packer(dtype, shared=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(shared, "FOLDER", tmp_path)
    return tmp_path


def test_tokenspeed_gets_an_item_for_each_image():
    for images in (TILED, PATCHED):
        whole, stripped = (tokenspeed_inputs(images, inline(), pixels=pixels) for pixels in (True, False))
        for item, image in zip(whole.items, images, strict=True):
            assert (item.modality, item.placeholder_token_id) == (common_pb2.IMAGE, TOKEN)
            assert item.content_hash == image.content_hash
            assert ranges(item.placeholders) == list(image.placeholders)
            assert array(item.encoder_input) == normalized(image)
            item.ClearField("encoder_input")
        assert stripped == whole
    assert sides(whole.items[0]) == {"image_grid_thw": ("int64", [[1, 6, 8]]), "patches_per_image": ("int64", [48])}
    assert sides(tokenspeed_inputs(TILED, inline(), pixels=True).items[0]) == {}


def test_sglang_gets_one_tensor_and_never_a_file(folder):
    inputs = sglang_inputs(PATCHED, inline())
    assert array(inputs.pixel_values) == normalized(*PATCHED)
    assert sides(inputs)["image_grid_thw"] == ("int64", [[1, 6, 8], [1, 2, 2]])
    assert (inputs.im_token_id, ranges(inputs.mm_placeholders)) == (TOKEN, [(3, 12), (20, 1)])
    assert ranges(sglang_inputs(TILED, inline()).mm_placeholders) == [(2, 4), (8, 4), (15, 4), (30, 4)]
    with Packer("float32", shared=True) as packer:
        assert array(sglang_inputs(LARGE, packer).pixel_values) == normalized(*LARGE)
        assert list(folder.iterdir()) == []


def test_vllm_is_told_how_to_cut_qwens_patches_and_its_decode_leg_keeps_the_grids():
    whole, stripped = (vllm_inputs(PATCHED, inline(), pixels=pixels) for pixels in (True, False))
    assert array(whole.pixel_values) == normalized(*PATCHED)
    assert dict(whole.flat_keys) == {"pixel_values": "patches_per_image"}
    assert not stripped.HasField("pixel_values")
    for inputs in (whole, stripped):
        grids = {"image_grid_thw": ("int64", [[1, 6, 8], [1, 2, 2]]), "patches_per_image": ("int64", [48, 4])}
        assert sides(inputs) == grids
        assert set(inputs.batched_keys) == set(grids)
        assert inputs.keep_on_cpu_keys == ["image_grid_thw"]
        assert inputs.mm_hashes == ["03" * 32, "14" * 32]
        assert (inputs.im_token_id, ranges(inputs.mm_placeholders)) == (TOKEN, [(3, 12), (20, 1)])


def test_vllm_gets_one_range_for_all_of_an_images_tiles():
    whole, stripped = (vllm_inputs(TILED, inline(), pixels=pixels) for pixels in (True, False))
    assert array(whole.pixel_values) == normalized(*TILED)
    assert ranges(whole.mm_placeholders) == [(2, 17), (30, 4)]
    mask = np.ones((4, 16, 16)).tolist()
    assert sides(whole) == {"num_patches": ("int64", [3, 1]), "pixel_attention_mask": ("uint8", mask)}
    assert whole.batched_keys == ["num_patches"]
    assert dict(whole.flat_keys) == {"pixel_values": "num_patches", "pixel_attention_mask": "num_patches"}
    # With no tensor at all, its servicer salts the prefix cache with the hashes.
    assert (stripped.HasField("pixel_values"), sides(stripped), stripped.mm_hashes) == (False, {}, whole.mm_hashes)


def test_narrow_types_round_as_torch_does_and_bytes_stay_bytes():
    import torch

    def packed(dtype, images=TILED):
        tensor = vllm_inputs(images, inline(dtype), pixels=True).pixel_values
        assert tensor.dtype == dtype
        return tensor

    exact = torch.tensor(array(packed("float32")))
    for dtype in ("bfloat16", "float16"):
        assert packed(dtype).inline == exact.to(getattr(torch, dtype)).view(torch.uint8).numpy().tobytes()
    assert packed("uint8").inline == TILED[0].pixels.data + TILED[1].pixels.data
    assert array(packed("uint8", PATCHED))[0, :12].tolist() == [3, 4, 5, 6, 3, 4, 5, 6, 7, 8, 9, 10]
    with pytest.raises(Unsupported, match="float8"):
        inline("float8")


def test_large_tensors_go_by_files_and_those_left_unread_are_removed(folder):
    with Packer("float32", shared=True) as packer:
        read, unread, small = tokenspeed_inputs([*LARGE, *LARGE, TILED[0]], packer, pixels=True).items
        to_vllm = vllm_inputs(LARGE, packer, pixels=True).pixel_values
        assert small.encoder_input.WhichOneof("payload") == "inline"
        for tensor in (read.encoder_input, unread.encoder_input, to_vllm):
            data = (folder / tensor.shm.name).read_bytes()
            assert (tensor.shm.offset, tensor.shm.nbytes) == (0, len(data))
            assert data == bytes(inline().pixels(LARGE).data)
        (folder / read.encoder_input.shm.name).unlink()
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("step", ["pixels", "fdopen"])
def test_an_exit_while_a_thread_packs_leaves_no_file(folder, monkeypatch, step):
    reached, may_go_on, owner = threading.Event(), threading.Event(), Packer if step == "pixels" else os
    original = getattr(owner, step)

    def paused(*arguments):
        reached.set()
        may_go_on.wait()
        return original(*arguments)

    monkeypatch.setattr(owner, step, paused)
    with ThreadPoolExecutor() as threads:
        with Packer("float32", shared=True) as packer:
            packing = threads.submit(tokenspeed_inputs, LARGE * 2, packer, pixels=True)
            assert reached.wait(60)
        may_go_on.set()
        packing.result()
    assert list(folder.iterdir()) == []


def test_a_full_or_missing_folder_means_inline(folder, monkeypatch):
    def full(descriptor, mode):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fdopen", full)
    for place in (folder, folder / "missing"):
        monkeypatch.setattr(shared, "FOLDER", place)
        with Packer("float32", shared=True) as packer:
            assert array(vllm_inputs(LARGE, packer, pixels=True).pixel_values) == normalized(*LARGE)
            assert not any(path.suffix != ".lock" for path in folder.iterdir())
    assert list(folder.iterdir()) == []


def test_only_a_dead_writers_files_are_orphans(folder):
    code = (
        "import pathlib, sys; from corral.engines.media import shared; shared.FOLDER = pathlib.Path(sys.argv[1]);"
        "print(shared.SharedFiles().write(memoryview(b'x')), flush=True); input()"
    )
    (folder / "another-program").touch()
    with Packer("float32", shared=True) as packer:
        tokenspeed_inputs(LARGE, packer, pixels=True)
        kept = set(folder.iterdir())
        with subprocess.Popen([sys.executable, "-c", code, folder], stdin=-1, stdout=-1, text=True) as other:
            theirs = folder / other.stdout.readline().strip()
            remove_orphans()
            assert theirs.read_bytes() == b"x"
            other.kill()
        remove_orphans()
        assert set(folder.iterdir()) == kept


def test_the_namespace_is_the_boot_and_the_device(monkeypatch, tmp_path):
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert shm.shm_namespace_id() == f"{boot}:{Path('/dev/shm').stat().st_dev}"
    monkeypatch.setattr(shm, "FOLDER", tmp_path / "missing")
    assert shm.shm_namespace_id() is None
