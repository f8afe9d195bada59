"""Moves image embeddings and KV between workers. Everything here runs on the event loop.

The router gives both workers the same room number, which is good for one payload. The `Sender` opens the room and
later fills it. The `Receiver` claims it, before or after that, over a connection that it keeps. The bytes follow on
that connection, or a transfer backend moves them.
"""
