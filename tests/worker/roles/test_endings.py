"""However a leg ends, its peers hear at once, and nothing stays held."""

import asyncio
from dataclasses import replace

import pytest
from grpc import StatusCode
from safetensors.torch import load_file, save_file

from corral_worker.disaggregation.sender import Sender
from tests.support.ports import HeldPort
from tests.worker.images import closed, picture, with_images
from tests.worker.local import copy_model, random_prompt
from tests.worker.process import failed_peers, read_all, refusal, request
from tests.worker.roles.group import Group, answer, encode_request

ABORTED = StatusCode.ABORTED


@pytest.mark.parametrize("how", ["abort", "cancel"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_an_ended_leg_frees_what_it_holds(any_group, gate, role, how):
    group, message = any_group, with_images(picture())
    legs = group.split(message)
    with closed(gate):
        await group.encode.encode(*legs.encode)
        calls = {name: getattr(group, name).stub.Generate(getattr(legs, name)) for name in ("prefill", "decode")}
        await group.prefill.until_holding(rooms=1)
        await group.decode.until_holding(waiting=1)
        ended = calls.pop(role)
        if how == "abort":
            assert await getattr(group, role).abort(message.request_id)
            holdings = getattr(group, role).holdings()
            assert (holdings.rooms, holdings.waiting) == (0, 0)
            await refusal(read_all(ended), ABORTED)
        else:
            ended.cancel()
        # A claim that was still on its way is not missed by its sender, so a router aborts every leg.
        if role == "prefill":
            address = group.prefill.bootstrap_address
            assert await failed_peers(read_all(calls["decode"]), f"prefill worker at {address}") == [address]
        else:
            await group.prefill.abort(message.request_id)
            assert await failed_peers(read_all(calls["prefill"])) == []
        await group.encode.abort(legs.encode[0].request_id)
        await group.until_idle()
    (record,) = getattr(group, role).records(message.request_id)
    assert record.outcome == {"abort": "aborted", "cancel": "cancelled"}[how]


async def test_prefill_stops_by_itself_when_decode_leaves(group, gate):
    legs = group.split(with_images(picture()))
    with closed(gate):
        await group.encode.encode(*legs.encode)
        prefill, twins = group.prefill.start(legs.prefill), []
        await group.prefill.until_holding(rooms=1)
        for name in ("twin-0", "twin-1"):
            twins.append(group.decode.start(request(request_id=name, kv_bootstrap_info=legs.decode.kv_bootstrap_info)))
        # The refusal of one shows that the other's claim has arrived.
        (refused,), (claiming,) = await asyncio.wait(twins, return_when=asyncio.FIRST_COMPLETED)
        assert "claimed already" in await refusal(refused, ABORTED)
        await group.decode.abort(f"twin-{twins.index(claiming)}")
        await refusal(claiming, ABORTED)
        assert "decode worker did not take" in await refusal(prefill, ABORTED)
        await group.encode.abort(legs.encode[0].request_id)


async def test_aborting_an_encode_drops_its_work_and_fails_the_others_by_name(group, gate):
    message = with_images(picture())
    legs = group.split(message)
    with closed(gate):
        await group.encode.encode(*legs.encode)
        prefill, decode = group.prefill.start(legs.prefill), group.decode.start(legs.decode)
        assert await group.encode.abort(legs.encode[0].request_id)
        assert group.encode.holdings().rooms == 0
        assert f"encode worker at 127.0.0.1:{group.encode.bootstrap_port}" in await refusal(prefill, ABORTED)
        assert "prefill worker at" in await refusal(decode, ABORTED)
        assert await failed_peers(prefill) == [group.encode.bootstrap_address]
        assert await failed_peers(decode) == [group.prefill.bootstrap_address, group.encode.bootstrap_address]
        await group.until_idle()
    (record,) = group.encode.records(message.request_id)
    assert (record.outcome, record.images_encoded) == ("aborted", 0)


async def test_prefill_holds_no_pages_while_it_waits_and_decode_frees_its_own(group):
    message = request(stream=True, max_new_tokens=None)
    legs = group.split(message)
    prefill = group.prefill.start(legs.prefill)
    await group.prefill.until_holding(rooms=1, pages=0, buffered_bytes=5 * 512 + 256)
    assert not prefill.done()
    decode = group.decode.stub.Generate(legs.decode)
    await decode.read()
    await prefill
    await group.decode.abort(message.request_id)
    assert group.decode.holdings().pages == 0


async def test_a_full_encoder_refuses_more(group, gate):
    messages = [encode_request(with_images(picture()).mm_inputs.items[0]) for _ in range(5)]
    with closed(gate):
        for message in messages[:4]:
            await group.encode.encode(message)
        await refusal(group.encode.encode(messages[4]), StatusCode.RESOURCE_EXHAUSTED)
        load = await group.encode.load()
        assert (load.num_running_reqs, load.num_waiting_reqs) == (1, 3)
        for message in messages[:4]:
            assert await group.encode.abort(message.request_id)
    assert group.encode.records(messages[4].request_id)[0].outcome == "resource_exhausted"


async def test_rooms_and_claims_expire(own, group):
    encode, prefill = await asyncio.gather(*(own(role, "--room-timeout-secs", 0.2) for role in ("encode", "prefill")))
    group = Group(prefill, group.decode, encode)
    legs = group.split(with_images(picture()))
    await encode.encode(*legs.encode)
    await encode.until_idle()
    assert encode.records("")[0].outcome == "aborted"
    assert await failed_peers(prefill.start(legs.prefill), "encode worker at") == [encode.bootstrap_address]
    # A claim that comes after the room has ended learns the cause too.
    assert await failed_peers(group.decode.start(legs.decode)) == [prefill.bootstrap_address, encode.bootstrap_address]

    assert "decode worker did not take" in await refusal(prefill.start(group.split(request()).prefill), ABORTED)
    decode = group.decode.start(group.split(request()).decode)
    assert await failed_peers(decode, "prefill worker at") == [prefill.bootstrap_address]
    await group.until_idle()


async def test_signalled_sources_serve_their_rooms_and_then_exit(own, group, single):
    grace = ("--shutdown-grace-secs", 600)
    encode, prefill = await asyncio.gather(own("encode", *grace), own("prefill", *grace, "--transfer-buffer-mb", 1))
    group, message = Group(prefill, group.decode, encode), with_images(picture(), text=random_prompt(1500))
    legs = group.split(message)
    await encode.encode(*legs.encode)
    encode.process.popen.terminate()
    await encode.until_healthy(False)
    await refusal(encode.encode(*group.split(message).encode), StatusCode.UNAVAILABLE)

    prefilling = prefill.start(legs.prefill)
    assert await encode.process.exit_status() == 0
    await prefill.until_holding(buffered_bytes=len(message.tokenized.input_ids) * 512 + 256)
    too_much = group.split(request(random_prompt(1500))).prefill
    assert "transfer buffer" in await refusal(prefill.start(too_much), StatusCode.RESOURCE_EXHAUSTED)

    prefill.process.popen.terminate()
    await prefill.until_healthy(False)
    assert answer(await group.decode.start(legs.decode)) == answer(await single.start(message))
    await prefilling
    assert await prefill.process.exit_status() == 0


async def test_data_of_another_prompt_or_checkpoint_is_refused_and_a_dead_peer_is_named(
    own, group, vision, tmp_path, cleanup
):
    for other in (request([9] * 5), with_images(picture())):
        mine = request() if not other.mm_inputs.items else with_images(picture())
        legs = replace(group, encode=None).split(mine)
        other.kv_bootstrap_info.CopyFrom(legs.decode.kv_bootstrap_info)
        prefill = group.prefill.start(legs.prefill)
        assert "its prompt is" in await refusal(group.decode.start(other), ABORTED)
        await prefill

    path = copy_model(vision, tmp_path) / "model.safetensors"
    save_file({name: 1.01 * tensor for name, tensor in load_file(vision / path.name).items()}, path)
    held = HeldPort()  # so that nothing else gets the port once the worker is dead
    cleanup.callback(held.close)
    group = replace(group, prefill=await own("prefill", "--bootstrap-port", held.port, model=tmp_path))
    legs = group.split(request())
    prefill = group.prefill.start(legs.prefill)
    decode = group.decode.start(legs.decode)
    assert "its checkpoint is" in await refusal(decode, ABORTED)
    assert await failed_peers(decode) == [group.prefill.bootstrap_address]
    await prefill
    legs = group.split(with_images(picture()))
    await group.encode.encode(*legs.encode)
    assert "its checkpoint is" in await refusal(group.prefill.start(legs.prefill), ABORTED)

    decode = group.decode.start(group.split(request()).decode)
    await group.decode.until_holding(waiting=1)
    group.prefill.process.popen.kill()
    assert f"prefill worker at 127.0.0.1:{group.prefill.bootstrap_port}" in await refusal(decode, ABORTED)
    assert await failed_peers(decode) == [group.prefill.bootstrap_address]


@pytest.mark.parametrize("host", ["::1", "[::1]"])
async def test_a_failed_ipv6_peer_is_named_in_brackets(group, cleanup, host):
    try:
        held = HeldPort("::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    cleanup.callback(held.close)
    room = {"bootstrap_host": host, "bootstrap_port": held.port, "bootstrap_room": 1}
    assert await failed_peers(group.decode.start(request(kv_bootstrap_info=room))) == [held.authority]


async def test_a_peer_that_metadata_cannot_carry_is_left_out(group):
    sender = await Sender.start("grpc", "127.0.0.1", 0)
    try:
        sender.rooms.open(1).end("[::1]:2 failed", ["é:1", "a\nb:1", "a" * 20_000, "[::1]:2"])
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": sender.port, "bootstrap_room": 1}
        peers = await failed_peers(group.decode.start(request(kv_bootstrap_info=room)))
    finally:
        await sender.close()
    assert peers == [f"127.0.0.1:{sender.port}", "[::1]:2"]
