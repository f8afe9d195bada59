import os

# Starting a server as another user forks, and gRPC's fork handlers can crash that child before it runs the program.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
