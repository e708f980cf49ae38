"""How a request or reply travels on a lane.

A frame is a u32 length, a protobuf header of that length, and then the tensors that the header
names, as raw bytes. On a gRPC stream it is cut into chunks. On a Unix socket the tensors are left
out, since both ends see them in shared memory.
"""

import socket
import struct
from collections.abc import Iterator, Sequence

LANE_SERVICE, LANE_METHOD = "shoal.Lane", "Exchange"
CHUNK_BYTES = 1 << 20
_MOST_HEADER_BYTES = 64 << 20
_LENGTH = struct.Struct("<I")


def frame(header: bytes) -> bytes:
    return _LENGTH.pack(len(header)) + header


def chunks(header: bytes, tensors: Sequence[memoryview]) -> Iterator[bytes]:
    held: list[memoryview] = []
    room = CHUNK_BYTES
    for view in (memoryview(frame(header)), *tensors):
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


def receive(doorbell: socket.socket, data: bytes = b"") -> bytes:
    """The next header on a Unix socket, of which `data` has arrived. Never are two in flight."""
    while len(data) < _LENGTH.size or len(data) < _LENGTH.size + _header_length(data):
        more = doorbell.recv(1 << 16)
        if not more:
            raise EOFError("the lane closed")
        data += more
    return data[_LENGTH.size :]


def _header_length(data: bytes | bytearray) -> int:
    length: int = _LENGTH.unpack_from(data)[0]
    if length > _MOST_HEADER_BYTES:
        raise EOFError(f"a header claims {length} bytes")
    return length
