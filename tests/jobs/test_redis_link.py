import asyncio

import pytest

from corral.domain.errors import StartupError
from corral.jobs.periodic import stop
from corral.jobs.redis_link import RedisLink

BAD_OPTIONS = ["colour=red", "ssl_cert_reqs=none", "protocol=9", "socket_timeout=soon", "socket_timeout=-1"]
BAD_OPTIONS += ["encoding=nope", "decode_responses=true", "retry=3", "max_connections=1", "connection_class=x"]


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


@pytest.mark.parametrize(
    "url",
    [
        *(f"redis://:hunter2@127.0.0.1:1?{option}" for option in BAD_OPTIONS),
        "rediss://:hunter2@127.0.0.1:1?ssl_cert_reqs=maybe",
        "rediss://:hunter2@127.0.0.1:1?ssl_ca_certs=/no/such/file",
        "redis://:hunter2@a..b",
        "unix:///no/such/socket?password=hunter2&port=1",
    ],
)
def test_a_url_that_the_client_would_fail_on_is_refused(url):
    with pytest.raises(StartupError, match="--redis-url") as refusal:
        RedisLink(url, None, lambda: None)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("options", ["protocol=3", "db=2&socket_timeout=30&client_name=a&health_check_interval=1"])
async def test_a_url_with_good_options_works(redis, options):
    inbox, nudged = Inbox(), asyncio.Event()
    link = RedisLink(f"{redis.url}?{options}", inbox, nudged.set)
    tasks = list(map(asyncio.create_task, link.loops()))
    async with asyncio.timeout(60):
        await nudged.wait()
        link.dispatch("job", 0)
        while not inbox.jobs:
            await asyncio.sleep(0.02)
    await stop(tasks)
    await link.close()
