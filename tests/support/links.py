"""A slow link between two ports of this host."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    """Passes each connection on to `target`, `delay` late, and keeps what was sent there."""

    def __init__(self, target, delay=0.0):
        self._target, self._delay = target, delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sources, self._frozen = [], set()
        self.sent, self.returned = bytearray(), bytearray()
        threading.Thread(target=self._accept, daemon=True).start()

    def freeze(self):
        """The connections that there are stay open, and carry nothing more."""
        self._frozen = set(self._sources)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self._target))
                for way in ((near, far, self.sent), (far, near, self.returned)):
                    way[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source, sink, seen):
        self._sources.append(source)
        with suppress(OSError), sink:
            while data := source.recv(1 << 22):
                time.sleep(self._delay)
                seen += data
                if source not in self._frozen:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
