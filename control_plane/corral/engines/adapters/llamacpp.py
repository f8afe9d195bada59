"""llama.cpp's llama-server."""

from collections.abc import Hashable
from typing import ClassVar

from corral.domain.engine_errors import EngineError
from corral.domain.engine_reports import EngineInfo
from corral.domain.workers import EngineModel
from corral.engines.fields import positive_int
from corral.engines.http import HttpEngine, ListedModel, TokenRoutes


class LlamaCppHttp(HttpEngine):
    name = "llamacpp"
    owners = ("llamacpp",)
    gauges = ("llamacpp:kv_cache_usage_ratio", "llamacpp:requests_processing", "llamacpp:requests_deferred")
    token_routes: ClassVar = TokenRoutes("", "content", "add_special", "content")
    takes_template_variables = True
    early_usage_fields: ClassVar = {"timings_per_token": True}
    fails_chats_on_embedding_models = True
    ascii_only: ClassVar = {"grammar": "root ::= [ -~]+"}

    async def read_progress(self) -> Hashable | None:
        # Its /metrics is off by default, and counts a request only at its end. This counts each slot's tokens.
        return await self._get("/slots")

    async def describe(self) -> EngineInfo:
        # Its health route and model list take any key, so only this shows a wrong one.
        try:
            await self._get("/props")
        except EngineError as error:
            if error.status == 401:
                raise
        return await super().describe()

    async def version(self) -> str | None:
        build = (await self.get_object("/props")).get("build_info")
        return self.quote(build) if isinstance(build, str) else None

    def to_model(self, entry: ListedModel) -> EngineModel:
        meta = entry.meta if isinstance(entry.meta, dict) else {}
        names = entry.aliases if isinstance(entry.aliases, list) else []
        aliases = tuple(name for name in names if isinstance(name, str) and name != entry.id)
        return EngineModel(entry.id, aliases, context_length=positive_int(meta.get("n_ctx")))
