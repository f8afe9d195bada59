"""HTTP/1.1, HTTP/2 and gRPC clients for engines. They know nothing of inference."""
