"""The other side of a transfer, as a process to kill or stop, and a way to act in mid-transfer."""

import asyncio
import os
import signal
import sys
import weakref

import numpy as np

from corral_worker.disaggregation import receiver as receiving
from corral_worker.disaggregation.base import Payload, TransferSettings
from corral_worker.disaggregation.receiver import Receiver
from corral_worker.disaggregation.sender import Sender

HOST = "127.0.0.1"
FILLED, UNFILLED = 1, 2
BIG_BYTES = 80 * 2**20
# Frequent heartbeats, so that a test can shorten the peer timeout.
TEST_SETTINGS = TransferSettings(peer_timeout_secs=60, heartbeat_secs=0.05)


def big_payload():
    """More than a socket's buffers hold, and than one of Mooncake's reads moves."""
    return Payload({}, [np.ones(BIG_BYTES, np.uint8).data])


def in_mid_transfer(action):
    """Call `action` once the first byte of the next big payload has arrived, and before the last.

    Returns a list, which gets a weak reference to the memory that is being filled.
    """
    allocate, memory = receiving.allocate, []

    def watched(sizes):
        buffers = allocate(sizes)
        if sum(sizes) == BIG_BYTES:
            receiving.allocate = allocate
            memory.append(weakref.ref(buffers[0].obj))
            buffers[0][0] = 0
            watch(buffers[0])
        return buffers

    def watch(buffer):
        if buffer[0]:
            action()
        else:
            asyncio.get_running_loop().call_soon(watch, buffer)

    receiving.allocate = watched
    return memory


async def be_sender(backend, host=HOST, port=0):
    sender = await Sender.start(backend, host, int(port), TEST_SETTINGS)
    sender.rooms.open(FILLED).fill(big_payload())
    sender.rooms.open(UNFILLED)
    print(f"port {sender.port}.")
    await asyncio.Event().wait()


async def be_receiver(backend, port, signal_name, host=HOST, sender_host=HOST):
    receiver = Receiver(backend, host)
    if signal_name:
        in_mid_transfer(lambda: os.kill(os.getpid(), signal.Signals[signal_name]))
    payload = await receiver.claim(sender_host, int(port), FILLED)
    print(f"received {np.count_nonzero(payload.buffers[0])} ones")


if __name__ == "__main__":
    asyncio.run({"sender": be_sender, "receiver": be_receiver}[sys.argv[1]](*sys.argv[2:]))
