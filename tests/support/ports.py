import socket


class HeldPort:
    """A port that nobody else is given. It refuses connections until a server of ours listens there."""

    def __init__(self, host="127.0.0.1"):
        self.host = host
        self._holder = self._bind(0)
        self.port = self._holder.getsockname()[1]
        self.authority = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    def listener(self):
        return self._bind(self.port)

    def close(self):
        self._holder.close()

    def _bind(self, port):
        bound = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        # Lets a second socket bind, for as long as this one does not listen.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((self.host, port))
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # for servers that set only this one
        return bound
