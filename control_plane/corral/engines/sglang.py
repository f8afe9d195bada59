"""SGLang's HTTP server."""

from typing import Any

from corral.engines.base import positive_int
from corral.engines.http import HttpEngine


class SglangHttp(HttpEngine):
    owners = ("sglang", "nvidia")

    async def version(self) -> str | None:
        info = await self._server_info()
        return self.quote(str(info.get("version", "unknown"))) if "model_path" in info else None

    async def count_ranks(self) -> int | None:
        return positive_int((await self._server_info()).get("dp_size"))

    async def _server_info(self) -> dict[str, Any]:
        # Older releases have only the second route.
        return await self.get_object("/server_info") or await self.get_object("/get_server_info")
