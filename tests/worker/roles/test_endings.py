"""However a leg ends, its peers hear at once, and nothing stays held."""

import asyncio
from dataclasses import replace

import pytest
from grpc import StatusCode
from safetensors.torch import load_file, save_file

from tests.worker.images import closed, picture, with_images
from tests.worker.local import copy_model, random_prompt
from tests.worker.process import read_all, refusal, request
from tests.worker.roles.team import Team, answer, encode_request

ABORTED = StatusCode.ABORTED


@pytest.mark.parametrize("how", ["abort", "cancel"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_an_ended_leg_frees_what_it_holds(any_team, gate, role, how):
    team, message = any_team, with_images(picture())
    legs = team.split(message)
    with closed(gate):
        await team.encode.encode(*legs.encode)
        calls = {name: getattr(team, name).stub.Generate(getattr(legs, name)) for name in ("prefill", "decode")}
        await team.prefill.until_holding(rooms=1)
        await team.decode.until_holding(waiting=1)
        ended = calls.pop(role)
        if how == "abort":
            assert await getattr(team, role).abort(message.request_id)
            holdings = getattr(team, role).holdings()
            assert (holdings.rooms, holdings.waiting) == (0, 0)
            await refusal(read_all(ended), ABORTED)
        else:
            ended.cancel()
        # A claim that was still on its way is not missed by its source, so a router aborts every leg.
        if role == "prefill":
            assert f"prefill worker at 127.0.0.1:{team.prefill.bootstrap_port}" in await refusal(
                read_all(calls["decode"]), ABORTED
            )
        else:
            await team.prefill.abort(message.request_id)
            await refusal(read_all(calls["prefill"]), ABORTED)
        await team.encode.abort(legs.encode[0].request_id)
        await team.until_idle()
    (record,) = getattr(team, role).records(message.request_id)
    assert record.outcome == {"abort": "aborted", "cancel": "cancelled"}[how]


async def test_prefill_stops_by_itself_when_decode_leaves(team, gate):
    legs = team.split(with_images(picture()))
    with closed(gate):
        await team.encode.encode(*legs.encode)
        prefill, twins = team.prefill.start(legs.prefill), []
        await team.prefill.until_holding(rooms=1)
        for name in ("twin-0", "twin-1"):
            twins.append(team.decode.start(request(request_id=name, kv_bootstrap_info=legs.decode.kv_bootstrap_info)))
        # The refusal of one shows that the other's claim has arrived.
        (refused,), (claiming,) = await asyncio.wait(twins, return_when=asyncio.FIRST_COMPLETED)
        assert "claimed already" in await refusal(refused, ABORTED)
        await team.decode.abort(f"twin-{twins.index(claiming)}")
        await refusal(claiming, ABORTED)
        assert "decode worker did not take" in await refusal(prefill, ABORTED)
        await team.encode.abort(legs.encode[0].request_id)


async def test_aborting_an_encode_drops_its_work_and_fails_the_others_by_name(team, gate):
    message = with_images(picture())
    legs = team.split(message)
    with closed(gate):
        await team.encode.encode(*legs.encode)
        prefill, decode = team.prefill.start(legs.prefill), team.decode.start(legs.decode)
        assert await team.encode.abort(legs.encode[0].request_id)
        assert team.encode.holdings().rooms == 0
        assert f"encode worker at 127.0.0.1:{team.encode.bootstrap_port}" in await refusal(prefill, ABORTED)
        assert "prefill worker at" in await refusal(decode, ABORTED)
        await team.until_idle()
    (record,) = team.encode.records(message.request_id)
    assert (record.outcome, record.images_encoded) == ("aborted", 0)


async def test_prefill_holds_no_pages_while_it_waits_and_decode_frees_its_own(team):
    message = request(stream=True, max_new_tokens=None)
    legs = team.split(message)
    prefill = team.prefill.start(legs.prefill)
    await team.prefill.until_holding(rooms=1, pages=0, buffered_bytes=5 * 512 + 256)
    assert not prefill.done()
    decode = team.decode.stub.Generate(legs.decode)
    await decode.read()
    await prefill
    await team.decode.abort(message.request_id)
    assert team.decode.holdings().pages == 0


async def test_a_full_encoder_refuses_more(team, gate):
    messages = [encode_request(with_images(picture()).mm_inputs.items[0]) for _ in range(5)]
    with closed(gate):
        for message in messages[:4]:
            await team.encode.encode(message)
        await refusal(team.encode.encode(messages[4]), StatusCode.RESOURCE_EXHAUSTED)
        load = await team.encode.load()
        assert (load.num_running_reqs, load.num_waiting_reqs) == (1, 3)
        for message in messages[:4]:
            assert await team.encode.abort(message.request_id)
    assert team.encode.records(messages[4].request_id)[0].outcome == "resource_exhausted"


async def test_rooms_and_claims_expire(own, team):
    encode, prefill = await asyncio.gather(*(own(role, "--room-timeout-secs", 0.2) for role in ("encode", "prefill")))
    team = Team(prefill, team.decode, encode)
    legs = team.split(with_images(picture()))
    await encode.encode(*legs.encode)
    await encode.until_idle()
    assert encode.records("")[0].outcome == "aborted"
    assert "encode worker at" in await refusal(prefill.start(legs.prefill), ABORTED)

    assert "decode worker did not take" in await refusal(prefill.start(team.split(request()).prefill), ABORTED)
    assert "prefill worker at" in await refusal(team.decode.start(team.split(request()).decode), ABORTED)
    await team.until_idle()


async def test_signalled_sources_serve_their_rooms_and_then_exit(own, team, single):
    grace = ("--shutdown-grace-secs", 600)
    encode, prefill = await asyncio.gather(own("encode", *grace), own("prefill", *grace, "--transfer-buffer-mb", 1))
    team, message = Team(prefill, team.decode, encode), with_images(picture(), text=random_prompt(1500))
    legs = team.split(message)
    await encode.encode(*legs.encode)
    encode.process.popen.terminate()
    await encode.until_healthy(False)
    await refusal(encode.encode(*team.split(message).encode), StatusCode.UNAVAILABLE)

    prefilling = prefill.start(legs.prefill)
    assert await encode.process.exit_status() == 0
    await prefill.until_holding(buffered_bytes=len(message.tokenized.input_ids) * 512 + 256)
    too_much = team.split(request(random_prompt(1500))).prefill
    assert "transfer buffer" in await refusal(prefill.start(too_much), StatusCode.RESOURCE_EXHAUSTED)

    prefill.process.popen.terminate()
    await prefill.until_healthy(False)
    assert answer(await team.decode.start(legs.decode)) == answer(await single.start(message))
    await prefilling
    assert await prefill.process.exit_status() == 0


async def test_data_of_another_prompt_or_checkpoint_is_refused_and_a_dead_peer_is_named(own, team, vision, tmp_path):
    for other in (request([9] * 5), with_images(picture())):
        mine = request() if not other.mm_inputs.items else with_images(picture())
        legs = replace(team, encode=None).split(mine)
        other.kv_bootstrap_info.CopyFrom(legs.decode.kv_bootstrap_info)
        prefill = team.prefill.start(legs.prefill)
        assert "its prompt is" in await refusal(team.decode.start(other), ABORTED)
        await prefill

    path = copy_model(vision, tmp_path) / "model.safetensors"
    save_file({name: 1.01 * tensor for name, tensor in load_file(vision / path.name).items()}, path)
    team = replace(team, prefill=await own("prefill", model=tmp_path))
    legs = team.split(request())
    prefill = team.prefill.start(legs.prefill)
    assert "its checkpoint is" in await refusal(team.decode.start(legs.decode), ABORTED)
    await prefill
    legs = team.split(with_images(picture()))
    await team.encode.encode(*legs.encode)
    assert "its checkpoint is" in await refusal(team.prefill.start(legs.prefill), ABORTED)

    decode = team.decode.start(team.split(request()).decode)
    await team.decode.until_holding(waiting=1)
    team.prefill.process.popen.kill()
    assert f"prefill worker at 127.0.0.1:{team.prefill.bootstrap_port}" in await refusal(decode, ABORTED)
