"""A gRPC server for calls with one request, on the `h2` library.

grpcio takes a system call, a thread's wake-up and a task's for each message, which is more than all the rest of a
token's cost. Here the messages that one engine step brings leave in one write for each connection.
"""
