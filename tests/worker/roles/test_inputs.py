"""Tensors and bootstrap info, well formed and not."""

import os

import pytest
import torch
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from tests.worker.images import closed, inline, move_to_shm, picture, with_images
from tests.worker.process import refusal, request
from tests.worker.roles.group import answer, encode_request

INVALID = StatusCode.INVALID_ARGUMENT


def changed(part=lambda item: item, **fields):
    def change(item):
        for name, value in fields.items():
            setattr(part(item), name, value)

    return change


def pixels(tensor):
    return lambda item: item.encoder_input.CopyFrom(inline(tensor))


def side_tensor(**fields):
    return lambda item: item.model_specific_tensors["grid"].CopyFrom(pb.TensorData(**fields))


# Each spoils an item of two tiles.
BAD_ITEMS = [
    (changed(lambda item: item.encoder_input, inline=b"1234"), "has 4 bytes"),
    (changed(lambda item: item.encoder_input, dtype="bfloat16"), "need 12288"),
    (changed(lambda item: item.encoder_input, dtype="uint32"), "dtype"),
    (changed(lambda item: item.encoder_input, dtype=""), "dtype"),
    (changed(lambda item: item.encoder_input.remote, transport="nixl"), "inline or in shared memory"),
    (changed(lambda item: item.encoder_input.shm, name="corral-test-absent", nbytes=24576), "cannot read"),
    (lambda item: item.ClearField("encoder_input"), "no pixels"),
    (pixels(torch.zeros(1, 3, 32, 32)), "shape"),
    (pixels(torch.zeros(2, 3, 32, 16)), "shape"),
    *(
        (pixels(torch.full((2, 3, 32, 32), value, dtype=dtype)), "not finite")
        for value, dtype in ((torch.nan, torch.float32), (torch.inf, torch.bfloat16), (-torch.inf, torch.float16))
    ),
    (changed(lambda item: item.placeholders[0], length=0), "length 0"),
    (lambda item: item.ClearField("placeholders"), "no placeholders"),
    (changed(content_hash=b"short"), "content_hash"),
    (changed(modality=common_pb2.VIDEO), "modality"),
    (side_tensor(shape=[3], dtype="int64", inline=bytes(12)), "grid"),
    (side_tensor(shape=[1], dtype="decimal", inline=bytes(8)), "grid"),
]
BAD_FOR_THE_PROMPT = [
    (changed(lambda item: item.placeholders[1], offset=2**32 - 1), "out of range"),
    (changed(lambda item: item.placeholders[1], offset=0), "not a run"),
    (changed(lambda item: item.placeholders[1], offset=3), "overlap"),
    (changed(placeholder_token_id=9), "not a run"),
]


async def test_bad_items_are_refused_by_name(single, group):
    for spoil, complaint in BAD_ITEMS + BAD_FOR_THE_PROMPT:
        message = with_images(picture(2))
        spoil(item := message.mm_inputs.items[0])
        assert complaint in await refusal(single.start(message), INVALID)
        if (spoil, complaint) in BAD_ITEMS:
            assert complaint in await refusal(group.encode.encode(encode_request(item)), INVALID)
    await refusal(single.start(with_images(picture(100))), StatusCode.RESOURCE_EXHAUSTED)  # over its message limit


async def test_every_form_of_the_same_pixels_gives_the_same_answer(single, group, cleanup):
    image = picture(2)
    expected = answer(await single.start(with_images(image, return_logprob=True)))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for run in (single.start, group.run):
            message = with_images(image.to(dtype), return_logprob=True)
            item = message.mm_inputs.items[0]
            item.content_hash = os.urandom(32)  # or the cache would answer
            item.model_specific_tensors["counts"].CopyFrom(inline(torch.ones(3, dtype=torch.uint32)))
            tensors = (item.encoder_input, item.model_specific_tensors["counts"]) if dtype != torch.float16 else ()
            files = [move_to_shm(tensor, cleanup, offset=3) for tensor in tensors]
            (choice,) = answer(await run(message))
            assert choice["logprobs"] == pytest.approx(expected[0]["logprobs"], abs=1e-4)
            assert not any(file.exists() for file in files)


async def test_shared_files_are_removed_however_the_request_ends(single, group, gate, cleanup):
    def in_shm(**fields):
        message = with_images(picture(), **fields)
        return message, move_to_shm(message.mm_inputs.items[0].encoder_input, cleanup)

    for worker, fields, code in (
        (single, {"temperature": -1}, INVALID),
        (single, {"request_id": ""}, INVALID),
        (group.decode, {}, INVALID),
        (group.encode, {}, StatusCode.UNIMPLEMENTED),
    ):
        message, file = in_shm(**fields)
        await refusal(worker.start(message), code)
        assert not file.exists()

    message, file = in_shm()
    await refusal(single.encode(encode_request(message.mm_inputs.items[0])), StatusCode.UNIMPLEMENTED)
    assert not file.exists()

    message, file = in_shm()
    os.truncate(file, 100)
    assert "does not have 12288 bytes" in await refusal(single.start(message), INVALID)
    assert not file.exists()

    message, file = in_shm()
    with closed(gate):
        call = single.stub.Generate(message)
        await single.until_holding(buffered_bytes=12288)
        assert not file.exists()
        call.cancel()
        await single.until_idle()


async def test_a_shared_name_leads_nowhere_else(single, cleanup, tmp_path):
    message = with_images(picture())
    tensor = message.mm_inputs.items[0].encoder_input
    outside = tmp_path / "pixels"
    outside.write_bytes(tensor.inline)
    file = move_to_shm(tensor, cleanup)
    for name in (str(outside), f"../..{outside}", "..", "", "a\0b"):
        tensor.shm.name = name
        assert "plain file name" in await refusal(single.start(message), INVALID)
    tensor.shm.name = file.name
    file.unlink()
    file.symlink_to(outside)
    assert "cannot read" in await refusal(single.start(message), INVALID)
    os.mkfifo(file)
    assert "does not have 12288 bytes" in await refusal(single.start(message), INVALID)
    assert outside.exists()


async def test_each_role_says_which_bootstrap_info_it_lacks(group):
    for worker in (group.prefill, group.decode):
        assert "needs kv_bootstrap_info" in await refusal(worker.start(request()), INVALID)
    assert "bootstrap_host" in await refusal(group.decode.start(request(kv_bootstrap_info={})), INVALID)

    legs = group.split(with_images(picture()))
    legs.prefill.encode_bootstrap_info.items[0].item_index = 1
    assert "item_index 1" in await refusal(group.prefill.start(legs.prefill), INVALID)
    legs.prefill.ClearField("encode_bootstrap_info")
    assert "no pixels" in await refusal(group.prefill.start(legs.prefill), INVALID)

    (first,) = legs.encode
    await group.encode.encode(first)
    second = encode_request(first.mm_inputs.items[0], room=first.items[0].bootstrap_room)
    assert "bootstrap_room" in await refusal(group.encode.encode(second), INVALID)
    second.ClearField("items")
    assert "bootstrap_room" in await refusal(group.encode.encode(second), INVALID)
    assert await group.encode.abort(first.request_id), "the refusals left the room to its owner"
