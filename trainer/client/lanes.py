"""The trainer's end of both lanes."""

import os
import queue
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any, Protocol

import grpc

from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers, whereabouts
from shoal.lane import frames, shared_memory
from shoal.lane.headers import MALFORMED, Exchange, Reply, decode_reply, encode
from shoal.lane.payload import EXACT, Codec, Fill, Lent, Spans
from shoal.proto import job_pb2
from shoal.proto import pserver_pb2 as pb
from shoal.tensors.blocks import Layout, lazy_memory
from shoal.tensors.rows import Rows, Values, headers, payload, raw, read_rows
from shoal.trainer.client.routing import Routing

_OPEN_SECONDS = 10.0
# A last resort: the end of a shard's lease, or a missed ping, ends a call much sooner.
_REPLY_SECONDS = 600


class Lane(Protocol):
    """One request at a time. Raises OSError, EOFError or grpc.RpcError when it is broken."""

    fill: Fill
    codec: Codec

    def send(self, request: Exchange, rows: Sequence[Rows]) -> None: ...

    def receive(self, codec: Codec) -> Reply:
        """By the time this returns, the changed weights are in the lane's memory. Rows follow."""

    def close(self) -> None:
        """May be called from any thread, and ends a `receive`."""


class SharedLane:
    """Replies have a socket of their own: reading from one wakes its sender, if that waits on it."""

    def __init__(self, name: str, fence: pb.Fence, descriptor: int) -> None:
        self._sockets = ExitStack()
        self._requests = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
        self._replies, theirs = socket.socketpair()
        self._sockets.enter_context(self._replies)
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

    def send(self, request: Exchange, rows: Sequence[Rows]) -> None:
        frames.send(self._requests, encode(request), payload(rows, EXACT) if rows else ())

    def receive(self, codec: Codec) -> Reply:
        return decode_reply(self._reader.header())

    def close(self) -> None:
        for each in (self._requests, self._replies):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._sockets.close()  # not in `close`: another thread could be using the descriptors


class StreamLane:
    def __init__(
        self,
        peers: Peers,
        shard: job_pb2.Member,
        fence: pb.Fence,
        lent: Lent,
        weights: Spans,
        gradients: Spans,
    ) -> None:
        self._weights, self._gradients, self._lent = weights, gradients, lent
        self.codec = Codec(fence.compression)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._channel = peers.access.channel(shard.address, frames.CHUNK_BYTES)
        chunks = (chunk for frame in iter(self._outbox.get, None) for chunk in frame)
        method: Any = self._channel.stream_stream(f"/{frames.LANE_SERVICE}/{frames.LANE_METHOD}")
        self._reader = frames.ChunkReader(method(chunks, metadata=peers.metadata(shard)))
        self.fill: Fill = self._reader.fill
        self._outbox.put(frames.chunks(fence.SerializeToString(), ()))

    def send(self, request: Exchange, rows: Sequence[Rows]) -> None:
        present = request.push.present if request.push else b""
        gradients = self._gradients.pack(present, self.codec, self._lent)
        self._outbox.put(
            frames.chunks(encode(request), chain(gradients, payload(rows, self.codec)))
        )

    def receive(self, codec: Codec) -> Reply:
        reply = decode_reply(self._reader.header())
        self._weights.unpack(reply.changed, codec, self.fill)
        return reply

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()


class Lanes:
    """A lane to every shard of one generation, and the memory that they fill.

    After any failure all of it is given up, memory included: a shard that was only paused may
    still read or write there.
    """

    def __init__(self, job: job_pb2.Job, layout: Layout, peers: Peers, compression: str) -> None:
        self.generation, self._peers, self._compression = job.generation, peers, compression
        self.memory = memoryview(b"")  # the weights, and then the gradients
        self._shards, self._layout = list(job.shards), layout
        self._pieces = layout.pieces(len(self._shards))
        self._slots = tuple(range(len(self._shards)))
        self._routing = Routing(self._pieces)
        self._lanes: list[Lane] = []
        self._lent: Lent = {}
        self._closed = False

    @property
    def lent(self) -> Lent | None:
        """None if a shard reads the gradients in the memory."""
        return self._lent if all(isinstance(lane, StreamLane) for lane in self._lanes) else None

    def open(self, transport: str) -> None:
        size = 2 * self._layout.size
        descriptor = shared_memory.create(size) if transport == "auto" else None
        try:
            if descriptor is None:
                self.memory = lazy_memory(size)
            else:
                self.memory = shared_memory.view(descriptor, size)
            for shard, pieces in zip(self._shards, self._pieces, strict=True):
                fence = pb.Fence(shard=shard.id, generation=self.generation)
                if descriptor is None or not self._share(shard, fence, descriptor):
                    fence.compression = self._compression
                    halves = (
                        Spans(self.memory[at:], self._layout, pieces) for at in (0, size // 2)
                    )
                    self._add(StreamLane(self._peers, shard, fence, self._lent, *halves))
                    self._receive(len(self._lanes) - 1)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def exchange(self, request: Exchange, rows: Sequence[Rows] = ()) -> list[Reply]:
        """Send a request to every shard, and wait for all. Raises CallError."""
        shares = [*map(self._routing.split, rows)] if rows else ()
        for slot in self._slots:
            self._send(slot, request, _own(shares, slot) if rows else ())
        self._lent.clear()
        replies = []
        for slot in self._slots:
            replies.append(self._receive(slot, request.exact, None))
        return replies

    def look_up(self, rows: Rows, *, exact: bool) -> list[Reply]:
        """Fill in the values, asking each shard that holds any of the ids. Raises CallError."""
        shares = {
            slot: share for slot, share in self._routing.split(rows).items() if share.ids.size
        }
        for slot, share in shares.items():
            self._send(slot, Exchange(exact=exact), [share._replace(values=share.values[:, :0])])
        return [self._receive(slot, exact, share.values) for slot, share in shares.items()]

    def close(self) -> None:
        self._closed = True
        for lane in self._lanes:
            lane.close()

    def _share(self, shard: job_pb2.Member, fence: pb.Fence, descriptor: int) -> bool:
        """Trying is the test: two containers may have one host name and no memory in common."""
        peers = self._peers
        call = peers.call(shard, "Doorbell", fence, _OPEN_SECONDS)
        (doorbell,) = peers.gather([(shard, call)], lambda view: view.serves(self.generation))
        if not doorbell.socket:
            return False
        try:
            proven = pb.Fence(proof=peers.proof(shard))
            proven.MergeFrom(fence)
            lane = SharedLane(doorbell.socket, proven, descriptor)
        except OSError:
            return False
        self._add(lane)
        try:
            self._receive(len(self._lanes) - 1)
        except CallError:
            self._lanes.pop().close()
            return False
        return True

    def _add(self, lane: Lane) -> None:
        self._lanes.append(lane)
        if self._closed:
            lane.close()

    def _send(self, slot: int, request: Exchange, rows: Sequence[Rows]) -> None:
        request.rows = headers(rows) if rows else ()
        try:
            self._lanes[slot].send(request, rows)
        except OSError as error:
            raise CallError(f"a shard does not answer ({error})") from None

    def _receive(self, slot: int, exact: bool = False, looked_up: Values | None = None) -> Reply:
        lane = self._lanes[slot]
        codec = EXACT if exact else lane.codec
        try:
            reply = lane.receive(codec)
            if not reply.refusal:
                if looked_up is not None:
                    codec.unpack(lane.fill, [raw(looked_up)])
                elif reply.rows:
                    self._take_rows(slot, reply, read_rows(reply.rows, lane.fill, codec))
                return reply
            trouble = f"refuses ({reply.refusal})"
        except grpc.RpcError as error:
            trouble = f"does not answer ({self._peers.access.explain(self._shards[slot], error)})"
        except MALFORMED:
            trouble = "answers in another form (every role needs the same release of Shoal)"
        except (OSError, EOFError, ValueError) as error:  # ValueError: the channel was closed
            trouble = f"does not answer ({error})"
        raise CallError(f"{whereabouts(self._shards[slot])}: the shard {trouble}")

    def _take_rows(self, slot: int, reply: Reply, sent: Sequence[Rows]) -> None:
        changed = bytearray(reply.changed)
        for rows in sent:
            self._routing.write(slot, rows, self.memory)
            changed[rows.number] = 1
        reply.changed = bytes(changed)


def _own(shares: Sequence[Mapping[int, Rows]], slot: int) -> list[Rows]:
    return [share[slot] for share in shares if slot in share]
