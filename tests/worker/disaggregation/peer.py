"""The other side of a transfer, as a process to kill or stop, and a way to act in mid-transfer."""

import asyncio
import os
import signal
import sys
import weakref

import numpy as np

from corral_worker.disaggregation.base import Payload, TransferLimits
from corral_worker.disaggregation.receiver import Receiver
from corral_worker.disaggregation.sender import Sender

HOST = "127.0.0.1"
FILLED, UNFILLED = 1, 2
# Frequent heartbeats, so that a test can shorten the peer timeout.
TEST_LIMITS = TransferLimits(peer_timeout_secs=60, heartbeat_secs=0.05)


def big_payload():
    """More than a socket's buffers hold, and than one of Mooncake's reads moves."""
    return Payload({}, [np.ones(80 * 2**20, np.uint8).data])


def in_mid_transfer(receiver, action):
    """Call `action` once the first byte of a big payload has arrived, and before the last.

    Returns a list, which gets a weak reference to the memory that is being filled.
    """
    fetch, memory = receiver._backend.fetch, []

    async def watched(host, port, offer, buffers):
        memory.append(weakref.ref(buffers[0].obj))
        buffers[0][0] = 0
        watch(buffers[0])
        await fetch(host, port, offer, buffers)

    def watch(buffer):
        if buffer[0]:
            action()
        else:
            asyncio.get_running_loop().call_soon(watch, buffer)

    receiver._backend.fetch = watched
    return memory


async def be_sender(backend, host=HOST, port=0):
    sender = await Sender.start(backend, host, int(port), TEST_LIMITS)
    sender.rooms.open(FILLED).fill(big_payload())
    sender.rooms.open(UNFILLED)
    print(f"port {sender.port}.")
    await asyncio.Event().wait()


async def be_receiver(backend, port, signal_name, host=HOST, sender_host=HOST):
    receiver = Receiver(backend, host)
    if signal_name:
        in_mid_transfer(receiver, lambda: os.kill(os.getpid(), signal.Signals[signal_name]))
    payload = await receiver.claim(sender_host, int(port), FILLED)
    print(f"received {np.count_nonzero(payload.buffers[0])} ones")


if __name__ == "__main__":
    asyncio.run({"sender": be_sender, "receiver": be_receiver}[sys.argv[1]](*sys.argv[2:]))
