"""Routing keys are pinned. Requests without one, and new keys under `delegate`, go as under the default policy."""

from corral.routing.policies.cache_and_load import CacheAndLoad


class Manual(CacheAndLoad):
    pins_keys = True
