import asyncio
import os
import re
import signal
import socket
import sys
import weakref

import numpy as np
import pytest

from corral_worker.disaggregation import connections
from corral_worker.disaggregation.backends.mooncake import MooncakeEngine
from corral_worker.disaggregation.base import Payload, TransferError, TransferSettings
from corral_worker.disaggregation.receiver import Receiver
from corral_worker.disaggregation.sender import Sender
from corral_worker.errors import StartupError
from tests.support.ports import HeldPort
from tests.worker.disaggregation.conftest import until
from tests.worker.disaggregation.peer import FILLED, HOST, UNFILLED, big_payload, in_mid_transfer

HELLO = Payload({"says": "hello"}, [memoryview(b"hello")])


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


async def until_claimed(sender, number):
    await until(lambda: (room := sender.rooms.find(number)) and room.claimed)


async def test_a_payload_arrives_whole_in_memory_of_its_own(sender, claim):
    arrays = [noise(100_001), noise(0), np.arange(24, dtype=np.float32).reshape(2, 3, 4), noise(70 * 2**20 + 3)]
    header = {"shape": [2, 3, 4], "note": "é", "nothing": None}
    number = 2**63 - 1
    room = sender.rooms.open(number)
    room.fill(Payload(header, [array.data for array in arrays]))
    assert (len(sender.rooms), sender.rooms.bytes_held) == (1, sum(array.nbytes for array in arrays))

    payload = await claim(number)

    await room.delivered()
    assert (len(sender.rooms), sender.rooms.bytes_held) == (0, 0)
    assert payload.header == header
    assert [bytes(got) == sent.tobytes() for got, sent in zip(payload.buffers, arrays, strict=True)] == [True] * 4
    assert not any(buffer.readonly for buffer in payload.buffers)


async def test_a_payload_may_be_only_a_header(sender, claim):
    sender.rooms.open(1).fill(Payload({"a": 1}, []))
    assert await claim(1) == Payload({"a": 1}, [])


async def test_the_claim_may_come_first(sender, claim):
    claiming = claim(1)
    await until_claimed(sender, 1)
    assert len(sender.rooms) == 0
    sender.rooms.open(1).fill(HELLO)
    assert await claiming == HELLO


async def test_many_rooms_at_once_that_share_memory(sides, receiver):
    sender = await sides.sender(heartbeat_secs=0.002)  # so that heartbeats cross receipts and outcomes
    shared = noise(300_000).data
    payloads = [Payload({"n": n}, [shared[n * 1000 :], shared]) for n in range(40)]
    claims = [asyncio.create_task(receiver.claim(HOST, sender.port, n)) for n in range(40)]
    for n, payload in enumerate(payloads):
        sender.rooms.open(n).fill(payload)
    assert await asyncio.gather(*claims) == payloads
    await until(lambda: not len(sender.rooms))


async def test_a_claim_outwaits_every_limit_while_the_sender_works(sides):
    sender = await sides.sender(timeout_secs=0.1)
    room = sender.rooms.open(1)
    claiming = asyncio.create_task(sides.receiver(peer_timeout_secs=1.5).claim(HOST, sender.port, 1))
    await until_claimed(sender, 1)
    assert not (await asyncio.wait([claiming], timeout=1.7))[0]
    room.fill(HELLO)
    assert await claiming == HELLO


async def test_a_filled_room_that_nobody_claims_expires_and_lets_its_memory_go(sides):
    sender = await sides.sender(timeout_secs=0.05)
    array = np.ones(1000, np.uint8)
    memory = weakref.ref(array)
    room = sender.rooms.open(1)
    room.fill(Payload({}, [array.data]))
    del array

    with pytest.raises(TransferError, match=r"nobody claimed it within 0\.05 s"):
        await room.delivered()

    assert (len(sender.rooms), memory()) == (0, None)
    with pytest.raises(TransferError, match="nobody claimed it"):
        await sides.receiver().claim(HOST, sender.port, 1)


async def test_a_claim_for_a_room_that_never_opens_expires(sides):
    sender = await sides.sender(timeout_secs=0.05)
    with pytest.raises(TransferError, match=f"room 7 from {HOST}:{sender.port}: it was not opened within"):
        await sides.receiver().claim(HOST, sender.port, 7)


async def test_claims_hear_why_a_room_ended_whether_they_come_before_or_after(sender, claim):
    early = claim(1)
    await until_claimed(sender, 1)
    for number in (1, 2):
        sender.rooms.open(number).end(f"reason {number}")
    for number, claiming in enumerate([early, claim(2)], 1):
        with pytest.raises(TransferError, match=f"reason {number}$"):
            await claiming
    assert len(sender.rooms) == 0


async def test_a_room_is_opened_once_and_claimed_once(sender, claim):
    room = sender.rooms.open(1)
    first = claim(1)
    await until_claimed(sender, 1)

    async def refuses_both():
        with pytest.raises(TransferError, match="opened already"):
            sender.rooms.open(1)
        with pytest.raises(TransferError, match="claimed already"):
            await claim(1)

    await refuses_both()
    room.fill(HELLO)
    assert await first == HELLO
    await refuses_both()


async def test_claims_for_rooms_that_are_not_open_are_bounded(sides):
    sender, receiver = await sides.sender(max_early_claims=1), sides.receiver()
    waiting = asyncio.create_task(receiver.claim(HOST, sender.port, 1))
    await until_claimed(sender, 1)
    with pytest.raises(TransferError, match="claims are waiting already"):
        await receiver.claim(HOST, sender.port, 2)
    sender.rooms.open(3).fill(HELLO)
    assert await receiver.claim(HOST, sender.port, 3) == HELLO
    sender.rooms.open(1).fill(HELLO)
    assert await waiting == HELLO


async def test_a_sender_learns_that_the_receiver_left_before_it_fills_or_even_opens(sender, claim):
    early = sender.rooms.open(1)
    for number in (1, 2):
        claiming = claim(number)
        await until_claimed(sender, number)
        claiming.cancel()
    await until(lambda: not sender.rooms.find(2))
    for room in (early, sender.rooms.open(2)):
        with pytest.raises(TransferError, match="the receiver left"):
            await room.delivered()
        room.fill(HELLO)
    assert (len(sender.rooms), sender.rooms.bytes_held) == (0, 0)


async def test_cancelling_in_mid_transfer_frees_the_room_and_its_memory(sender, receiver, claim):
    payload = big_payload()
    memory = weakref.ref(payload.buffers[0].obj)
    room = sender.rooms.open(1)
    room.fill(payload)
    del payload
    claiming = claim(1)
    received = in_mid_transfer(claiming.cancel)
    with pytest.raises(TransferError, match="the receiver left"):
        await room.delivered()
    await until(lambda: memory() is None and received[0]() is None)
    assert len(sender.rooms) == 0


async def test_a_room_that_fails_in_mid_transfer_is_not_delivered_and_harms_no_other(sender, receiver, claim):
    room = sender.rooms.open(1)
    room.fill(big_payload())
    in_mid_transfer(lambda: room.end("aborted"))
    others = range(2, 10)
    for number in others:
        sender.rooms.open(number).fill(Payload({}, [np.ones(8 * 2**20, np.uint8).data]))
    dropped = claim(1)
    payloads = await asyncio.gather(*map(claim, others))
    with pytest.raises(TransferError, match="aborted"):
        await dropped
    assert [np.count_nonzero(payload.buffers[0]) for payload in payloads] == [8 * 2**20] * len(others)


@pytest.mark.parametrize(
    ("signal_name", "peer_timeout_secs", "reason"),
    [("SIGKILL", 60, "the receiver left"), ("SIGSTOP", 1, "no sign of life")],
)
async def test_a_receiver_that_dies_or_hangs_in_mid_transfer_frees_the_room(
    sides, signal_name, peer_timeout_secs, reason
):
    sender = await sides.sender(peer_timeout_secs=peer_timeout_secs)
    room = sender.rooms.open(FILLED)
    room.fill(big_payload())
    sides.process("receiver", sender.port, signal_name)
    with pytest.raises(TransferError, match=reason):
        await room.delivered()
    assert (len(sender.rooms), sender.rooms.bytes_held) == (0, 0)


async def test_a_sender_that_dies_fails_claims_that_fetch_or_wait(sides, receiver, cleanup):
    held = HeldPort()  # so that nothing else gets the port once the sender is dead
    cleanup.callback(held.close)
    process = sides.process("sender", HOST, held.port)
    port = int(process.expect(r"port (\d+)\.")[1])
    in_mid_transfer(process.kill)
    claims = [asyncio.create_task(receiver.claim(HOST, port, number)) for number in (UNFILLED, FILLED)]
    for claiming in claims:
        with pytest.raises(TransferError, match=f"from {HOST}:{port}: the source cannot be reached"):
            await claiming


async def test_a_sender_that_hangs_fails_the_claim(sides):
    process = sides.process("sender")
    port = int(process.expect(r"port (\d+)\.")[1])
    receiver = sides.receiver(peer_timeout_secs=1)
    in_mid_transfer(lambda: process.signal(signal.SIGSTOP))
    with pytest.raises(TransferError, match=f"from {HOST}:{port}: the source gave no sign of life for 1 s"):
        await receiver.claim(HOST, port, FILLED)


async def test_a_sender_that_closes_says_so_and_its_successor_is_reached_at_once(sides, receiver, cleanup):
    held = HeldPort()
    cleanup.callback(held.close)
    with pytest.raises(TransferError, match="cannot be reached"):
        await receiver.claim(HOST, held.port, 1)

    first = await sides.sender(port=held.port)
    claiming = asyncio.create_task(receiver.claim(HOST, held.port, 1))
    await until_claimed(first, 1)
    await first.close()
    with pytest.raises(TransferError, match="shutting down"):
        await claiming

    (await sides.sender(port=held.port)).rooms.open(1).fill(HELLO)
    assert await receiver.claim(HOST, held.port, 1) == HELLO


async def test_a_sender_is_reached_by_name(sides, receiver):
    sender = await sides.sender("localhost")
    sender.rooms.open(1).fill(HELLO)
    assert await receiver.claim("localhost", sender.port, 1) == HELLO


@pytest.mark.parametrize(("listens_on", "reached_at"), [("::1", "[::1]"), ("0.0.0.0", "127.0.0.1")])
async def test_ipv6_and_wildcard_hosts(sides, listens_on, reached_at):
    # In processes, since Mooncake settles on an address family once.
    port = sides.process("sender", listens_on).expect(r"port (\d+)\.")[1]
    receiving = sides.process("receiver", port, "", listens_on, reached_at)
    receiving.expect(f"received {big_payload().nbytes} ones")


async def test_a_stranger_on_the_port_gets_nothing_and_does_no_harm(sender, claim):
    sender.rooms.open(1).fill(HELLO)
    reader, writer = await asyncio.open_connection(HOST, sender.port)
    writer.write(bytes(24))
    assert await reader.read() == b""
    writer.close()
    assert await claim(1) == HELLO


async def test_a_taken_port_is_a_startup_error(sides):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=f"bootstrap port {HOST}:{port}: Address already in use$"):
            await sides.sender(port=port)


async def test_both_sides_hear_that_their_backends_differ(sides, sender, mooncake):
    other = {"grpc": "mooncake", "mooncake": "grpc"}[sides.backend]
    room = sender.rooms.open(1)
    for waiting in (sides.receiver(other).claim(HOST, sender.port, 1), room.delivered()):
        with pytest.raises(TransferError, match=f"--transfer-backend {sides.backend}, but the receiver has {other}"):
            await waiting


async def test_mooncake_has_memory_registered_only_while_it_moves(mooncake):
    before = dict(mooncake.registered)  # a read from a hung sender may be left from another test

    def registered():
        return len(mooncake.registered.items() - before.items())

    sender, receiver = await Sender.start("mooncake", HOST, 0, TransferSettings()), Receiver("mooncake", HOST)
    sender.rooms.open(1).fill(big_payload())
    counts = [registered()]
    in_mid_transfer(lambda: counts.append(registered()))
    await receiver.claim(HOST, sender.port, 1)
    await receiver.close()
    await sender.close()
    assert counts[0] == registered() == 0 < counts[1]


def test_a_missing_extra_or_unknown_backend_is_a_startup_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(StartupError, match=re.escape("pip install '.[mooncake]'")):
        MooncakeEngine(HOST)
    with pytest.raises(StartupError, match="choose grpc or mooncake"):
        Receiver("nixl", HOST)


async def test_one_connection_serves_one_transfer_after_another(monkeypatch):
    connect, opened = connections.connect, []
    monkeypatch.setattr(connections, "connect", lambda *address: opened.append(address) or connect(*address))
    sender, receiver = await Sender.start("grpc", HOST, 0), Receiver("grpc", HOST)
    for number, payload in enumerate(
        [HELLO, Payload({}, []), Payload({}, [noise(9 * 2**20).data, noise(0).data]), HELLO]
    ):
        (room := sender.rooms.open(number)).fill(payload)
        assert await receiver.claim(HOST, sender.port, number) == payload
        room.end("too late")  # before its receipt is read
    await receiver.close()
    await sender.close()
    assert len(opened) == 1


async def test_a_kept_connection_to_a_sender_that_has_restarted_is_replaced(sides, receiver, cleanup):
    cleanup.callback((held := HeldPort()).close)
    for _ in range(2):
        sender = await sides.sender(port=held.port)
        sender.rooms.open(1).fill(HELLO)
        assert await receiver.claim(HOST, held.port, 1) == HELLO
        await sender.close()


def test_mooncake_takes_rdma_only_when_told_to(mooncake, monkeypatch, tmp_path):
    assert os.environ["MC_FORCE_TCP"] == "1"
    monkeypatch.setattr("corral_worker.disaggregation.backends.mooncake._RDMA_ADAPTERS", tmp_path)
    with pytest.raises(StartupError, match="needs an RDMA adapter"):
        MooncakeEngine(HOST, "rdma")
