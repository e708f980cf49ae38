"""The trainer's end of each kind of lane."""

import queue
import socket
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Protocol

from shoal.cluster.peers import Peers
from shoal.lane import frames, sockets
from shoal.lane.headers import Exchange, Reply, decode_reply, encode
from shoal.lane.payload import EXACT, Codec, Fill, Lent, Spans, pack_rows
from shoal.proto import job_pb2
from shoal.proto import pserver_pb2 as pb
from shoal.tensors.rows import Rows

# A last resort: the end of a shard's lease, or a missed ping, ends a call much sooner.
_REPLY_SECONDS = 600


class Lane(Protocol):
    """One request at a time. Raises OSError, EOFError or grpc.RpcError when it is broken."""

    name: str
    fill: Fill
    codec: Codec

    def send(self, request: Exchange, rows: Sequence[Rows], lent: Lent | None) -> None: ...

    def receive(self, codec: Codec) -> Reply:
        """By the time this returns, the changed weights are in the lane's memory. Rows follow."""

    def close(self) -> None:
        """May be called from any thread, and ends a `receive`."""


class UnixLane:
    """Replies have a socket of their own: reading from one wakes its sender, if that waits on it."""

    name = "shared_memory"

    def __init__(self, name: str, fence: pb.Fence, descriptor: int) -> None:
        self._requests = socket.socket(socket.AF_UNIX)
        self._replies, theirs = socket.socketpair()
        for each in (self._requests, self._replies):
            weakref.finalize(self, each.close)  # not in `close`: a thread could still be using it
        self._reader, self.codec = frames.SocketReader(self._replies), EXACT
        self.fill: Fill = self._reader.fill
        with theirs:
            for each in (self._requests, self._replies, theirs):
                sockets.limit_reads(each, _REPLY_SECONDS)
            sockets.widen(self._requests)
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


class _CopyingLane(ABC):
    """It carries the tensors too."""

    _reader: frames.ChunkReader | frames.SocketReader

    def __init__(self, fence: pb.Fence, weights: Spans, gradients: Spans) -> None:
        self._weights, self._gradients = weights, gradients
        self.codec = Codec(fence.compression)
        self.fill: Fill = self._reader.fill
        self._put(fence.SerializeToString(), ())

    def send(self, request: Exchange, rows: Sequence[Rows], lent: Lent | None) -> None:
        tensors = self._gradients.pack(
            request.push.present if request.push else b"", self.codec, lent
        )
        self._put(encode(request), chain(tensors, pack_rows(rows, self.codec)) if rows else tensors)

    def receive(self, codec: Codec) -> Reply:
        reply = decode_reply(self._reader.header())
        self._weights.unpack(reply.changed, codec, self.fill)
        return reply

    @abstractmethod
    def _put(self, header: bytes, tensors: Iterable[memoryview]) -> None: ...


class TcpLane(_CopyingLane):
    name = "tcp"

    def __init__(
        self, host: str, offer: pb.DoorbellReply, fence: pb.Fence, weights: Spans, gradients: Spans
    ) -> None:
        self._socket = socket.create_connection((host, offer.port), sockets.OPENING_SECONDS)
        weakref.finalize(self, self._socket.close)
        sockets.tune(self._socket)
        self._socket.sendall(offer.key, socket.MSG_NOSIGNAL)
        self._reader = frames.SocketReader(self._socket)
        super().__init__(fence, weights, gradients)
        # Whatever else has that port may take the connection, and never answer.
        self._socket.recv(1, socket.MSG_PEEK)
        sockets.limit_reads(self._socket, _REPLY_SECONDS)

    def _put(self, header: bytes, tensors: Iterable[memoryview]) -> None:
        frames.send(self._socket, header, tensors)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class StreamLane(_CopyingLane):
    name = "grpc"

    def __init__(
        self, peers: Peers, shard: job_pb2.Member, fence: pb.Fence, weights: Spans, gradients: Spans
    ) -> None:
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._channel = peers.access.channel(shard.address, frames.CHUNK_BYTES)
        chunks = (chunk for frame in iter(self._outbox.get, None) for chunk in frame)
        method: Any = self._channel.stream_stream(f"/{frames.LANE_SERVICE}/{frames.LANE_METHOD}")
        self._reader = frames.ChunkReader(method(chunks, metadata=peers.metadata(shard)))
        super().__init__(fence, weights, gradients)

    def _put(self, header: bytes, tensors: Iterable[memoryview]) -> None:
        self._outbox.put(frames.chunks(header, tensors))

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()


FASTEST_FIRST = UnixLane.name, TcpLane.name, StreamLane.name
