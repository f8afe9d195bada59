"""A control plane of separate processes. Each has a data folder of its own, as if on a machine of its own."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tests.support.corral import Corral


class Cluster:
    def __init__(self, folder, database_url, redis_url=None, *, runners=1, routers=1):
        self._folder, self._numbers, self.started = folder, count(), []
        self._flags = ["--database-url", database_url, "--secret-key", "shared"]
        self._flags += ["--redis-url", redis_url] if redis_url else []
        with ThreadPoolExecutor() as pool:
            self.api, *others = pool.map(self.start, ["api", *["jobs"] * runners, *["router"] * routers])
        self.runners, self.routers = others[:runners], others[runners:]

    def start(self, part, data_dir=None):
        process = Corral(data_dir or self._folder / f"{part}-{next(self._numbers)}", "--only", part, *self._flags)
        self.started.append(process)
        return process

    def close(self):
        for process in self.started:
            process.kill()
        for process in self.started:
            assert "Traceback" not in process.output, process.output
