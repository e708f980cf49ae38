"""Serves TCP lanes. Nothing of a connection is parsed until it has shown a key."""

import secrets
import socket
import threading
from contextlib import suppress

from shoal.cluster.net import addresses
from shoal.errors import ShoalError
from shoal.lane import frames, sockets
from shoal.pserver.lanes.requests import replies
from shoal.pserver.lanes.server import accept_in_background, send_all
from shoal.pserver.shard import Shard

_MOST_KEYS = 4096  # that nobody has used yet
_MOST_STRANGERS = 128  # connections that have yet to show one


class TcpServer:
    def __init__(self, shard: Shard, host: str, port: int) -> None:
        self._shard, self._lock = shard, threading.Lock()
        # Both are oldest first, and the oldest makes room for a new one.
        self._keys: dict[bytes, None] = {}
        self._strangers: dict[socket.socket, None] = {}
        try:
            listener = addresses.listener(host, port)
        except OSError as error:
            raise ShoalError(
                f"Cannot listen on {addresses.join(host, port)!r}: {error.strerror}. Give --tcp-port "
                "a free port, or leave it out."
            ) from None
        self.port: int = listener.getsockname()[1]
        accept_in_background(listener, self._serve)

    def new_key(self) -> bytes:
        """For a caller that has the token. It opens one connection."""
        with self._lock:
            self._keys[key := secrets.token_bytes(sockets.KEY_BYTES)] = None
            if len(self._keys) > _MOST_KEYS:
                del self._keys[next(iter(self._keys))]
        return key

    def _serve(self, connection: socket.socket) -> None:
        sockets.limit_reads(connection, sockets.OPENING_SECONDS)
        if self._shows_key(connection):
            sockets.limit_reads(connection, 0)  # a batch may take any time
            sockets.tune(connection)
            send_all(connection, replies(self._shard, frames.SocketReader(connection)))

    def _shows_key(self, connection: socket.socket) -> bool:
        with self._lock:
            self._strangers[connection] = None
            if len(self._strangers) > _MOST_STRANGERS:
                del self._strangers[oldest := next(iter(self._strangers))]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        key = b""
        with suppress(OSError):
            key = connection.recv(sockets.KEY_BYTES, socket.MSG_WAITALL)
        with self._lock:
            self._strangers.pop(connection, None)
            return self._keys.pop(key, False) is None
