import asyncio
import re
import signal
import socket
import sys
import weakref

import numpy as np
import pytest

from corral_worker.errors import StartupError
from corral_worker.transfer.backends import create_receiver, start_source
from corral_worker.transfer.base import Limits, Parcel, TransferError
from corral_worker.transfer.mooncake import Engine
from tests.support.ports import HeldPort
from tests.worker.transfer.conftest import until
from tests.worker.transfer.peer import FILLED, HOST, UNFILLED, big_parcel, in_mid_transfer

HELLO = Parcel({"says": "hello"}, [memoryview(b"hello")])


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


async def until_claimed(source, number):
    await until(lambda: (room := source._table._find(number)) and room.claimed)


async def test_a_parcel_arrives_whole_in_memory_of_its_own(source, claim):
    arrays = [noise(100_001), noise(0), np.arange(24, dtype=np.float32).reshape(2, 3, 4), noise(70 * 2**20 + 3)]
    header = {"shape": [2, 3, 4], "note": "é", "nothing": None}
    number = 2**63 - 1
    room = source.open(number)
    room.fill(Parcel(header, [array.data for array in arrays]))
    assert (source.rooms, source.bytes_held) == (1, sum(array.nbytes for array in arrays))

    parcel = await claim(number)

    await room.delivered()
    assert (source.rooms, source.bytes_held) == (0, 0)
    assert parcel.header == header
    assert [bytes(got) == sent.tobytes() for got, sent in zip(parcel.buffers, arrays, strict=True)] == [True] * 4
    assert not any(buffer.readonly for buffer in parcel.buffers)


async def test_a_parcel_may_be_only_a_header(source, claim):
    source.open(1).fill(Parcel({"a": 1}, []))
    assert await claim(1) == Parcel({"a": 1}, [])


async def test_the_claim_may_come_first(source, claim):
    claiming = claim(1)
    await until_claimed(source, 1)
    assert source.rooms == 0
    source.open(1).fill(HELLO)
    assert await claiming == HELLO


async def test_many_rooms_at_once_that_share_memory(sides, receiver):
    source = await sides.source(pulse_secs=0.002)  # so that signs of life cross receipts and outcomes
    shared = noise(300_000).data
    parcels = [Parcel({"n": n}, [shared[n * 1000 :], shared]) for n in range(40)]
    claims = [asyncio.create_task(receiver.claim(HOST, source.port, n)) for n in range(40)]
    for n, parcel in enumerate(parcels):
        source.open(n).fill(parcel)
    assert await asyncio.gather(*claims) == parcels
    await until(lambda: not source.rooms)


async def test_a_claim_outwaits_every_limit_while_the_source_works(sides):
    source = await sides.source(timeout_secs=0.1)
    room = source.open(1)
    claiming = asyncio.create_task(sides.receiver(silence_secs=1.5).claim(HOST, source.port, 1))
    await until_claimed(source, 1)
    assert not (await asyncio.wait([claiming], timeout=1.7))[0]
    room.fill(HELLO)
    assert await claiming == HELLO


async def test_a_filled_room_that_nobody_claims_expires_and_lets_its_memory_go(sides):
    source = await sides.source(timeout_secs=0.05)
    array = np.ones(1000, np.uint8)
    memory = weakref.ref(array)
    room = source.open(1)
    room.fill(Parcel({}, [array.data]))
    del array

    with pytest.raises(TransferError, match=r"nobody claimed it within 0\.05 s"):
        await room.delivered()

    assert (source.rooms, memory()) == (0, None)
    with pytest.raises(TransferError, match="nobody claimed it"):
        await sides.receiver().claim(HOST, source.port, 1)


async def test_a_claim_for_a_room_that_never_opens_expires(sides):
    source = await sides.source(timeout_secs=0.05)
    with pytest.raises(TransferError, match=f"room 7 from {HOST}:{source.port}: it was not opened within"):
        await sides.receiver().claim(HOST, source.port, 7)


async def test_claims_hear_why_a_room_ended_whether_they_come_before_or_after(source, claim):
    early = claim(1)
    await until_claimed(source, 1)
    for number in (1, 2):
        source.open(number).fail(f"reason {number}")
    for number, claiming in enumerate([early, claim(2)], 1):
        with pytest.raises(TransferError, match=f"reason {number}$"):
            await claiming
    assert source.rooms == 0


async def test_a_room_is_opened_once_and_claimed_once(source, claim):
    room = source.open(1)
    first = claim(1)
    await until_claimed(source, 1)

    async def refuses_both():
        with pytest.raises(TransferError, match="opened already"):
            source.open(1)
        with pytest.raises(TransferError, match="claimed already"):
            await claim(1)

    await refuses_both()
    room.fill(HELLO)
    assert await first == HELLO
    await refuses_both()


async def test_claims_for_rooms_that_are_not_open_are_bounded(sides):
    source, receiver = await sides.source(max_early_claims=1), sides.receiver()
    waiting = asyncio.create_task(receiver.claim(HOST, source.port, 1))
    await until_claimed(source, 1)
    with pytest.raises(TransferError, match="claims are waiting already"):
        await receiver.claim(HOST, source.port, 2)
    source.open(3).fill(HELLO)
    assert await receiver.claim(HOST, source.port, 3) == HELLO
    source.open(1).fill(HELLO)
    assert await waiting == HELLO


async def test_a_source_learns_that_the_receiver_left_before_it_fills_or_even_opens(source, claim):
    early = source.open(1)
    for number in (1, 2):
        claiming = claim(number)
        await until_claimed(source, number)
        claiming.cancel()
    await until(lambda: not source._table._find(2))
    for room in (early, source.open(2)):
        with pytest.raises(TransferError, match="the receiver left"):
            await room.delivered()
        room.fill(HELLO)
    assert (source.rooms, source.bytes_held) == (0, 0)


async def test_cancelling_in_mid_transfer_frees_the_room_and_its_memory(source, receiver, claim):
    parcel = big_parcel()
    memory = weakref.ref(parcel.buffers[0].obj)
    room = source.open(1)
    room.fill(parcel)
    del parcel
    claiming = claim(1)
    received = in_mid_transfer(receiver, claiming.cancel)
    with pytest.raises(TransferError, match="the receiver left"):
        await room.delivered()
    await until(lambda: memory() is None and received[0]() is None)
    assert source.rooms == 0


async def test_a_room_that_fails_in_mid_transfer_is_not_delivered_and_harms_no_other(source, receiver, claim):
    room = source.open(1)
    room.fill(big_parcel())
    in_mid_transfer(receiver, lambda: room.fail("aborted"))
    others = range(2, 10)
    for number in others:
        source.open(number).fill(Parcel({}, [np.ones(8 * 2**20, np.uint8).data]))
    dropped = claim(1)
    parcels = await asyncio.gather(*map(claim, others))
    with pytest.raises(TransferError, match="aborted"):
        await dropped
    assert [np.count_nonzero(parcel.buffers[0]) for parcel in parcels] == [8 * 2**20] * len(others)


@pytest.mark.parametrize(
    ("signal_name", "silence_secs", "reason"), [("SIGKILL", 60, "the receiver left"), ("SIGSTOP", 1, "no sign of life")]
)
async def test_a_receiver_that_dies_or_hangs_in_mid_transfer_frees_the_room(sides, signal_name, silence_secs, reason):
    source = await sides.source(silence_secs=silence_secs)
    room = source.open(FILLED)
    room.fill(big_parcel())
    sides.process("receiver", source.port, signal_name)
    with pytest.raises(TransferError, match=reason):
        await room.delivered()
    assert (source.rooms, source.bytes_held) == (0, 0)


async def test_a_source_that_dies_fails_claims_that_fetch_or_wait(sides, receiver):
    process = sides.process("source")
    port = int(process.expect(r"port (\d+)\.")[1])
    in_mid_transfer(receiver, process.kill)
    claims = [asyncio.create_task(receiver.claim(HOST, port, number)) for number in (UNFILLED, FILLED)]
    for claiming in claims:
        with pytest.raises(TransferError, match=f"from {HOST}:{port}: the source cannot be reached"):
            await claiming


async def test_a_source_that_hangs_fails_the_claim(sides):
    process = sides.process("source")
    port = int(process.expect(r"port (\d+)\.")[1])
    receiver = sides.receiver(silence_secs=1)
    in_mid_transfer(receiver, lambda: process.signal(signal.SIGSTOP))
    with pytest.raises(TransferError, match=f"from {HOST}:{port}: the source gave no sign of life for 1 s"):
        await receiver.claim(HOST, port, FILLED)


async def test_a_source_that_closes_says_so_and_its_successor_is_reached_at_once(sides, receiver, cleanup):
    held = HeldPort()
    cleanup.callback(held.close)
    with pytest.raises(TransferError, match="cannot be reached"):
        await receiver.claim(HOST, held.port, 1)

    first = await sides.source(port=held.port)
    claiming = asyncio.create_task(receiver.claim(HOST, held.port, 1))
    await until_claimed(first, 1)
    await first.close()
    with pytest.raises(TransferError, match="shutting down"):
        await claiming

    (await sides.source(port=held.port)).open(1).fill(HELLO)
    assert await receiver.claim(HOST, held.port, 1) == HELLO


async def test_a_source_is_reached_by_name(sides, receiver):
    source = await sides.source("localhost")
    source.open(1).fill(HELLO)
    assert await receiver.claim("localhost", source.port, 1) == HELLO


@pytest.mark.parametrize(("listens_on", "reached_at"), [("::1", "[::1]"), ("0.0.0.0", "127.0.0.1")])
async def test_ipv6_and_wildcard_hosts(sides, listens_on, reached_at):
    # In processes, since Mooncake settles on an address family once.
    port = sides.process("source", listens_on).expect(r"port (\d+)\.")[1]
    receiving = sides.process("receiver", port, "", listens_on, reached_at)
    receiving.expect(f"received {big_parcel().nbytes} ones")


async def test_a_stranger_on_the_port_gets_nothing_and_does_no_harm(source, claim):
    source.open(1).fill(HELLO)
    reader, writer = await asyncio.open_connection(HOST, source.port)
    writer.write(bytes(24))
    assert await reader.read() == b""
    writer.close()
    assert await claim(1) == HELLO


async def test_a_taken_port_is_a_startup_error(sides):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=f"bootstrap port {HOST}:{port}: Address already in use$"):
            await sides.source(port=port)


async def test_both_sides_hear_that_their_back_ends_differ(sides, source, mooncake):
    other = {"grpc": "mooncake", "mooncake": "grpc"}[sides.backend]
    room = source.open(1)
    for waiting in (sides.receiver(other).claim(HOST, source.port, 1), room.delivered()):
        with pytest.raises(TransferError, match=f"--transfer-backend {sides.backend}, but the receiver has {other}"):
            await waiting


async def test_mooncake_has_memory_registered_only_while_it_moves(mooncake):
    before = dict(mooncake.registered)  # a read from a hung source may be left from another test

    def registered():
        return len(mooncake.registered.items() - before.items())

    source, receiver = await start_source("mooncake", HOST, 0, Limits()), create_receiver("mooncake", HOST)
    source.open(1).fill(big_parcel())
    counts = [registered()]
    in_mid_transfer(receiver, lambda: counts.append(registered()))
    await receiver.claim(HOST, source.port, 1)
    await receiver.close()
    await source.close()
    assert counts[0] == registered() == 0 < counts[1]


def test_a_missing_extra_or_unknown_back_end_is_a_startup_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(StartupError, match=re.escape("pip install '.[mooncake]'")):
        Engine(HOST)
    with pytest.raises(StartupError, match="choose grpc or mooncake"):
        create_receiver("nixl", HOST)
