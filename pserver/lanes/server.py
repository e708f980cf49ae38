"""The server of the lanes that are sockets. Each has a thread, so none holds up another."""

import socket
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress

from shoal.cluster.watcher import RETRY_SECONDS
from shoal.lane import frames
from shoal.pserver.lanes.requests import Frame


def accept_in_background(listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    def run(connection: socket.socket) -> None:
        with connection, suppress(EOFError, OSError):
            serve(connection)

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=run, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(RETRY_SECONDS)

    threading.Thread(target=accept, name="shoal-lanes", daemon=True).start()


def send_all(sink: socket.socket, outgoing: Generator[Frame, None, None]) -> None:
    with closing(outgoing):
        for header, tensors in outgoing:
            frames.send(sink, header, tensors)
