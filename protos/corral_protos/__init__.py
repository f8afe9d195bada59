"""Corral's own gRPC services. `make protos` generates the modules here from the .proto files beside them."""
