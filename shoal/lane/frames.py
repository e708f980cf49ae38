"""How a request or reply travels on a lane.

A frame is a u32 length, a header of that length, and then the tensors and rows that
the header names, as raw bytes. On a gRPC stream it is cut into chunks. On a Unix socket the tensors
are left out, since both ends see them in shared memory. On TCP, a key comes before the first frame.
"""

import socket
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

LANE_SERVICE, LANE_METHOD = "shoal.Lane", "Exchange"
CHUNK_BYTES = 3 << 20  # smaller ones cost more wake-ups, and larger ones more cache misses
_MOST_HEADER_BYTES = 64 << 20
_MOST_VIEWS = 1024  # in one system call
_LENGTH = struct.Struct("<I")
_USUAL_BYTES = 448  # of a header at most. Python allocates this much without malloc


def frame(header: bytes) -> bytes:
    return _LENGTH.pack(len(header)) + header


def chunks(header: bytes, tensors: Iterable[memoryview]) -> Iterator[bytes]:
    held: list[memoryview] = []
    room = CHUNK_BYTES
    for view in chain([memoryview(frame(header))], tensors):
        while len(view) >= room:
            yield b"".join((*held, view[:room]))
            held, view, room = [], view[room:], CHUNK_BYTES
        held.append(view)
        room -= len(view)
    if room < CHUNK_BYTES:
        yield b"".join(held)


class ChunkReader:
    """Raises EOFError if the stream ends, so that half a push is never taken for a whole one."""

    def __init__(self, stream: Iterator[bytes]) -> None:
        self._stream, self._rest = stream, memoryview(b"")

    def header(self) -> bytes:
        length = bytearray(_LENGTH.size)
        self.fill([memoryview(length)])
        header = bytearray(_header_length(length))
        self.fill([memoryview(header)])
        return bytes(header)

    def fill(self, tensors: Sequence[memoryview]) -> None:
        rest = self._rest
        for view in tensors:
            while len(view) > len(rest):
                view[: len(rest)] = rest
                view = view[len(rest) :]
                chunk = next(self._stream, None)
                if chunk is None:
                    raise EOFError("the lane closed")
                rest = memoryview(chunk)
            view[:] = rest[: len(view)]
            rest = rest[len(view) :]
        self._rest = rest


class SocketReader:
    """As ChunkReader, for a socket on which `data` has arrived. Never are two frames in flight."""

    def __init__(self, source: socket.socket, data: bytes = b"") -> None:
        self._socket, self._rest = source, data

    def header(self) -> bytes:
        data = self._rest or self._socket.recv(_USUAL_BYTES)
        if data == frame(header := data[_LENGTH.size :]):
            self._rest = b""
            return header
        while len(data) < _LENGTH.size or len(data) < (end := _LENGTH.size + _header_length(data)):
            more = self._socket.recv(1 << 16)
            if not more:
                raise EOFError("the lane closed")
            data += more
        self._rest = data[end:]
        return data[_LENGTH.size : end]

    def fill(self, tensors: Sequence[memoryview]) -> None:
        views = deque(filter(None, tensors))
        while views and self._rest:
            done = min(len(views[0]), len(self._rest))
            views[0][:done], self._rest = self._rest[:done], self._rest[done:]
            _advance(views, done)
        while views:
            done = self._socket.recvmsg_into(islice(views, _MOST_VIEWS), 0, socket.MSG_WAITALL)[0]
            if not done:
                raise EOFError("the lane closed")
            _advance(views, done)


def send(sink: socket.socket, header: bytes, tensors: Iterable[memoryview]) -> None:
    if not tensors:
        sink.sendall(frame(header), socket.MSG_NOSIGNAL)
        return
    views = deque([memoryview(frame(header)), *filter(None, tensors)])
    while views:
        _advance(views, sink.sendmsg(islice(views, _MOST_VIEWS), (), socket.MSG_NOSIGNAL))


def _advance(views: deque[memoryview], count: int) -> None:
    """Drop the first `count` bytes."""
    while views and count >= len(views[0]):
        count -= len(views.popleft())
    if count:
        views[0] = views[0][count:]


def _header_length(data: bytes | bytearray) -> int:
    length: int = _LENGTH.unpack_from(data)[0]
    if length > _MOST_HEADER_BYTES:
        raise EOFError(f"a header claims {length} bytes")
    return length
