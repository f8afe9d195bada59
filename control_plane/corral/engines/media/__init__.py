"""Images as tensors for a gRPC call."""
