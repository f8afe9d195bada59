"""The gRPC server. Everything here runs on the event loop, and nothing imports torch until the port is bound.

A request goes from `service` to `worker` (or `roles`), which calls `parsing` and then `engine_client`. Its tokens come
back through `engine_client` and `responses`.
"""
