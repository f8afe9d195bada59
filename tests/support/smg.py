"""The real SMG, to compare Corral with."""

from contextlib import suppress

import requests

from tests.support.ports import HeldPort
from tests.support.processes import BIN, Process
from tests.support.waiting import wait_for


class Smg(Process):
    def __init__(self, *arguments, program=BIN / "smg"):
        # SMG cannot report a port of its own choice, so these are held for it until it is killed.
        self._ports = port, metrics = HeldPort(), HeldPort()
        addresses = ["--host", port.host, "--port", port.port]
        addresses += ["--prometheus-host", metrics.host, "--prometheus-port", metrics.port]
        super().__init__([program, "launch", *addresses, *arguments], {"HF_HUB_OFFLINE": 1})
        self.url = f"http://{port.authority}"
        try:
            wait_for(self._is_up, lambda: f"SMG to start:\n{self.output}")
        except BaseException:
            self.kill()
            raise

    def request(self, method, path, body=None):
        return requests.request(method, self.url + path, json=body, timeout=120)

    def post_worker(self, url, **spec):
        response = self.request("POST", "/workers", {"url": url, **spec})
        assert response.status_code == 202, response.text

    def wait_models(self, models):
        """Wait until each model has a ready worker and a tokenizer, which SMG loads afterwards."""

        def missing():
            workers = self.request("GET", "/workers").json()["workers"]
            tokenizers = self.request("GET", "/v1/tokenizers").json()["tokenizers"]
            ready = {worker["model_id"] for worker in workers if worker["status"] == "ready"}
            return set(models) - (ready & {tokenizer["name"] for tokenizer in tokenizers})

        wait_for(lambda: not missing(), lambda: f"{missing()} in SMG:\n{self.output}")

    def kill(self):
        super().kill()
        for port in self._ports:
            port.close()

    def _is_up(self):
        assert self.is_running, self.output
        with suppress(requests.ConnectionError):
            return self.request("GET", "/liveness").ok
        return False
