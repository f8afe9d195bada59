"""The rate at which a payload moves between two processes, against a plain socket copy in the same run.

Each figure is the median of several rounds, from asking for the bytes to holding them in new memory. The socket is
connected already, and blocks. A backend's time includes its rendezvous and receipt.
"""

import argparse
import asyncio
import importlib.util
import multiprocessing
import random
import socket
import statistics
import threading
import time
from multiprocessing.connection import Connection

import numpy as np
import uvloop

from corral_worker.disaggregation.backends import BACKENDS
from corral_worker.disaggregation.backends.tcp import CHUNK_BYTES
from corral_worker.disaggregation.base import Payload
from corral_worker.disaggregation.receiver import Receiver
from corral_worker.disaggregation.sender import Sender

HOST = "127.0.0.1"


def run_sender(pipe: Connection, backends: list[str], largest: int) -> None:
    data = np.random.default_rng(0).integers(0, 256, largest, np.uint8).data
    listener = socket.create_server((HOST, 0))

    def serve_socket() -> None:
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while size := connection.recv(8, socket.MSG_WAITALL):
            wanted = data[: int.from_bytes(size)]
            for start in range(0, len(wanted), CHUNK_BYTES):  # one call for a large payload is slower
                connection.sendall(wanted[start : start + CHUNK_BYTES])

    async def serve_rooms() -> None:
        senders = {backend: await Sender.start(backend, HOST, 0) for backend in backends}
        pipe.send({"socket": listener.getsockname()[1]} | {name: sender.port for name, sender in senders.items()})
        while order := await asyncio.to_thread(pipe.recv):
            backend, room, size = order
            senders[backend].rooms.open(room).fill(Payload({}, [data[:size]]))
            pipe.send(None)
        for sender in senders.values():
            await sender.close()

    threading.Thread(target=serve_socket, daemon=True).start()
    uvloop.run(serve_rooms())


def copy_by_socket(connection: socket.socket, size: int) -> memoryview:
    connection.sendall(size.to_bytes(8))
    rest = buffer = np.empty(size, np.uint8).data
    while rest:
        rest = rest[connection.recv_into(rest[:CHUNK_BYTES]) :]
    return buffer


async def measure(pipe: Connection, backends: list[str], sizes: list[int], rounds: int) -> None:
    ports = pipe.recv()
    receivers = {backend: Receiver(backend, HOST) for backend in backends}
    connection = socket.create_connection((HOST, ports["socket"]))
    print("| Payload | Way | ms | MB/s | Of the socket's rate |\n|---|---|---|---|---|")
    room = 0
    for size in sizes:
        times: dict[str, list[float]] = {way: [] for way in ports}
        samples = set()
        # The first round warms up. The order varies, since fresh memory costs more at some moments than at others.
        for way in (way for _ in range(rounds + 1) for way in random.sample(list(ports), len(ports))):
            room += 1
            if way in receivers:
                pipe.send((way, room, size))
                pipe.recv()
            started = time.perf_counter()
            if way in receivers:
                (received,) = (await receivers[way].claim(HOST, ports[way], room)).buffers
            else:
                received = copy_by_socket(connection, size)
            times[way].append(time.perf_counter() - started)
            samples.add(bytes(received[::4093]))
            del received
        if len(samples) > 1:
            raise SystemExit("The ways delivered different bytes")
        medians = {way: statistics.median(secs[1:]) for way, secs in times.items()}
        for way, secs in medians.items():
            share = medians["socket"] / secs
            print(f"| {size / 1e6:g} MB | {way} | {secs * 1e3:.2f} | {size / secs / 1e6:,.0f} | {share:.0%} |")
    connection.close()
    for receiver in receivers.values():
        await receiver.close()


def main() -> None:
    installed = [name for name in BACKENDS if name != "mooncake" or importlib.util.find_spec("mooncake")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=installed)
    parser.add_argument("--megabytes", nargs="+", type=float, default=[0.1, 1, 16, 64, 256, 1024])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    sizes = [round(megabytes * 1e6) for megabytes in options.megabytes]

    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    sender = context.Process(target=run_sender, args=(far_end, options.backends, max(sizes)), daemon=True)
    sender.start()
    far_end.close()
    uvloop.run(measure(pipe, options.backends, sizes, options.rounds))
    pipe.send(None)
    sender.join()


if __name__ == "__main__":
    main()
