"""SGLang's HTTP server."""

from dataclasses import replace
from typing import Any

from corral.engines.base import Vitals, positive_int
from corral.engines.http import HttpEngine


class SglangHttp(HttpEngine):
    owners = ("sglang", "nvidia")
    gauges = ("sglang:token_usage", "sglang:num_running_reqs", "sglang:num_queue_reqs")

    async def version(self) -> str | None:
        info = await self._server_info()
        return self.quote(str(info.get("version", "unknown"))) if "model_path" in info else None

    async def count_ranks(self) -> int | None:
        return positive_int((await self._server_info()).get("dp_size"))

    async def read_vitals(self) -> Vitals:
        info = await self._server_info()
        device = self.quote(str(info.get("device") or "")) or None
        return replace(
            await super().read_vitals(), device=device, kv_tokens=positive_int(info.get("max_total_num_tokens"))
        )

    async def _server_info(self) -> dict[str, Any]:
        # Older releases have only the second route.
        return await self.get_object("/server_info") or await self.get_object("/get_server_info")
