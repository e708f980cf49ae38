"""The trainer's end of both lanes."""

import queue
import socket
import struct
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Protocol

from shoal.cluster.peers import Peers
from shoal.lane import frames
from shoal.lane.headers import Exchange, Reply, decode_reply, encode
from shoal.lane.payload import EXACT, Codec, Fill, Lent, Spans, pack_rows
from shoal.proto import job_pb2
from shoal.proto import pserver_pb2 as pb
from shoal.tensors.rows import Rows

# A last resort: the end of a shard's lease, or a missed ping, ends a call much sooner.
_REPLY_SECONDS = 600


class Lane(Protocol):
    """One request at a time. Raises OSError, EOFError or grpc.RpcError when it is broken."""

    fill: Fill
    codec: Codec

    def send(self, request: Exchange, rows: Sequence[Rows], lent: Lent | None) -> None: ...

    def receive(self, codec: Codec) -> Reply:
        """By the time this returns, the changed weights are in the lane's memory. Rows follow."""

    def close(self) -> None:
        """May be called from any thread, and ends a `receive`."""


class UnixLane:
    """Replies have a socket of their own: reading from one wakes its sender, if that waits on it."""

    def __init__(self, name: str, fence: pb.Fence, descriptor: int) -> None:
        self._requests = socket.socket(socket.AF_UNIX)
        self._replies, theirs = socket.socketpair()
        for each in (self._requests, self._replies):
            weakref.finalize(self, each.close)  # not in `close`: a thread could still be using it
        self._reader, self.codec = frames.SocketReader(self._replies), EXACT
        self.fill: Fill = self._reader.fill
        with theirs:
            for each in (self._requests, self._replies, theirs):
                each.setblocking(True)  # whatever default time-out the script has set
            frames.widen(self._requests)
            # Unlike settimeout, this adds no system call to each exchange.
            timeout = struct.pack("ll", _REPLY_SECONDS, 0)
            self._replies.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
            self._requests.connect("\0" + name)
            opening = frames.frame(fence.SerializeToString())
            socket.send_fds(self._requests, [opening], [descriptor, theirs.fileno()])

    def send(self, request: Exchange, rows: Sequence[Rows], lent: Lent | None) -> None:
        frames.send(self._requests, encode(request), pack_rows(rows, EXACT) if rows else ())

    def receive(self, codec: Codec) -> Reply:
        return decode_reply(self._reader.header())

    def close(self) -> None:
        for each in (self._requests, self._replies):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class StreamLane:
    def __init__(
        self, peers: Peers, shard: job_pb2.Member, fence: pb.Fence, weights: Spans, gradients: Spans
    ) -> None:
        self._weights, self._gradients = weights, gradients
        self.codec = Codec(fence.compression)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._channel = peers.access.channel(shard.address, frames.CHUNK_BYTES)
        chunks = (chunk for frame in iter(self._outbox.get, None) for chunk in frame)
        method: Any = self._channel.stream_stream(f"/{frames.LANE_SERVICE}/{frames.LANE_METHOD}")
        self._reader = frames.ChunkReader(method(chunks, metadata=peers.metadata(shard)))
        self.fill: Fill = self._reader.fill
        self._outbox.put(frames.chunks(fence.SerializeToString(), ()))

    def send(self, request: Exchange, rows: Sequence[Rows], lent: Lent | None) -> None:
        present = request.push.present if request.push else b""
        gradients = self._gradients.pack(present, self.codec, lent)
        self._outbox.put(
            frames.chunks(encode(request), chain(gradients, pack_rows(rows, self.codec)))
        )

    def receive(self, codec: Codec) -> Reply:
        reply = decode_reply(self._reader.header())
        self._weights.unpack(reply.changed, codec, self.fill)
        return reply

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()
