import asyncio

from corral.jobs.periodic import stop
from corral.jobs.redis_link import RedisLink


class Inbox:
    def __init__(self):
        self.jobs = set()

    def dispatch(self, job_id, delay_secs):
        self.jobs.add(job_id)


async def test_wake_ups_and_nudges_cross_processes_also_after_redis_restarts(redis):
    inbox, nudged = Inbox(), asyncio.Event()
    sender, receiver = RedisLink(redis.url, None, lambda: None), RedisLink(redis.url, inbox, nudged.set)
    tasks = list(map(asyncio.create_task, sender.loops() + receiver.loops()))
    for job_id in ("before", "after"):
        # Twice, since subscribing is a nudge too. Hints may be lost, so they are repeated until one arrives.
        for _ in range(2):
            nudged.clear()
            while not (job_id in inbox.jobs and nudged.is_set()):
                sender.dispatch(job_id, 0)
                sender.announce_snapshot()
                await asyncio.sleep(0.05)
        redis.stop()
        redis.start()
    await stop(tasks)
    await sender.close()
    await receiver.close()
