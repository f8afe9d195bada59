"""vLLM's OpenAI server."""

from corral.engines.http import HttpEngine


class VllmHttp(HttpEngine):
    owners = ("vllm",)
    gauges = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")

    async def version(self) -> str | None:
        version = (await self.get_object("/version")).get("version")
        return self.quote(version) if isinstance(version, str) else None
