"""The gRPC surface and the life of the process. Only `startup` imports torch."""
