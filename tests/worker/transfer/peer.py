"""The other side of a transfer, as a process to kill or stop, and a way to act in mid-transfer."""

import asyncio
import os
import signal
import sys
import weakref

import numpy as np

from corral_worker.transfer.backends import create_receiver, start_source
from corral_worker.transfer.base import Limits, Parcel

HOST = "127.0.0.1"
FILLED, UNFILLED = 1, 2
# Signs of life come so often that a test's short limit of silence is met.
CHATTY = Limits(silence_secs=60, pulse_secs=0.05)


def big_parcel():
    """More than a socket's buffers hold, and than one of Mooncake's reads moves."""
    return Parcel({}, [np.ones(80 * 2**20, np.uint8).data])


def in_mid_transfer(receiver, action):
    """Call `action` once the first byte of a big parcel has arrived, and before the last.

    Returns a list, which gets a weak reference to the memory that is being filled.
    """
    fetch, memory = receiver._carrier.fetch, []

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

    receiver._carrier.fetch = watched
    return memory


async def be_source(backend, host=HOST):
    source = await start_source(backend, host, 0, CHATTY)
    source.open(FILLED).fill(big_parcel())
    source.open(UNFILLED)
    print(f"port {source.port}.")
    await asyncio.Event().wait()


async def be_receiver(backend, port, signal_name, host=HOST, source_host=HOST):
    receiver = create_receiver(backend, host)
    if signal_name:
        in_mid_transfer(receiver, lambda: os.kill(os.getpid(), signal.Signals[signal_name]))
    parcel = await receiver.claim(source_host, int(port), FILLED)
    print(f"received {np.count_nonzero(parcel.buffers[0])} ones")


if __name__ == "__main__":
    asyncio.run({"source": be_source, "receiver": be_receiver}[sys.argv[1]](*sys.argv[2:]))
