import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.corral import content
from tests.support.waiting import wait_for


@contextmanager
def traffic(corral, answer, clients=3, **fields):
    """Chat without pause during the block, insisting on right answers. Gives a wait for a few more."""
    stop, answered = threading.Event(), []

    def chat():
        while not stop.is_set():
            assert content(corral.chat(**fields)) == answer
            answered.append(True)

    def more_requests():
        goal = len(answered) + 2 * clients
        wait_for(lambda: len(answered) >= goal or any(client.done() for client in running))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(chat) for _ in range(clients)]
        try:
            more_requests()
            yield more_requests
        finally:
            stop.set()
        for client in running:
            client.result()
