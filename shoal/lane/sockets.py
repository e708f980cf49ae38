"""The options of a lane's sockets, which are the same at both ends."""

import socket
import struct
import sys

SUPPORTED = sys.platform == "linux"
KEY_BYTES = 32
OPENING_SECONDS = 5  # for a TCP connection to be made, and then to show its key
_PROBE_SECONDS, SILENT_SECONDS = 10, 30  # as gRPC's pings


def widen(unix: socket.socket) -> None:
    """So that a batch's rows go in few pieces. The kernel may allow less."""
    unix.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)


def limit_reads(source: socket.socket, seconds: int) -> None:
    """0 is no limit. Unlike settimeout, this adds no system call to each exchange."""
    source.setblocking(True)  # whatever default time-out the script has set
    source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def tune(tcp: socket.socket) -> None:
    """The kernel then gives up on a peer that is gone, or that has stopped reading."""
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, _PROBE_SECONDS),
        (socket.TCP_KEEPINTVL, _PROBE_SECONDS),
        (socket.TCP_USER_TIMEOUT, 1000 * SILENT_SECONDS),
    ):
        tcp.setsockopt(socket.IPPROTO_TCP, option, value)
