"""The shard's end of both lanes."""

import os
import secrets
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from itertools import chain

import grpc
from google.protobuf.message import DecodeError

from shoal.cluster.net.access import WRONG_TOKEN, proves
from shoal.cluster.watcher import RETRY_SECONDS
from shoal.lane import frames, shared_memory
from shoal.lane.headers import MALFORMED, Exchange, Reply, decode_exchange, encode
from shoal.lane.payload import COMPRESSIONS, EXACT, Codec, Fill, Spans
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.lanes.pacing import LEAST_BYTES, PUSH, REPLY
from shoal.pserver.shard import LaneState, RefusedError, Shard
from shoal.tensors.blocks import lazy_memory
from shoal.tensors.rows import headers, payload, raw, read_rows

_OPENED = encode(Reply())
_REFUSALS = (RefusedError, DecodeError, MemoryError, *MALFORMED)


def _refusal(error: Exception) -> bytes:
    return encode(Reply(refusal=str(error) or "out of memory"))


def stream_handler(shard: Shard) -> grpc.GenericRpcHandler:
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(
        lambda requests, _: serve_stream(shard, requests)
    )
    return grpc.method_handlers_generic_handler(frames.LANE_SERVICE, {frames.LANE_METHOD: handler})


def serve_stream(shard: Shard, requests: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from _exchange_chunks(shard, frames.ChunkReader(requests))
    except _REFUSALS as error:
        yield from frames.chunks(_refusal(error), ())
    except (EOFError, grpc.RpcError):
        return


def _exchange_chunks(shard: Shard, reader: frames.ChunkReader) -> Iterator[bytes]:
    fence = pb.Fence.FromString(reader.header())
    layout, pieces = shard.share(fence)
    if fence.compression not in ("", *COMPRESSIONS):
        raise RefusedError("it does not know that compression")
    memory, codec = lazy_memory(2 * layout.size), Codec(fence.compression)
    weights, gradients = (Spans(memory[at:], layout, pieces) for at in (0, layout.size))
    lane = shard.open_lane(fence, memory)
    yield from frames.chunks(_OPENED, ())
    # A sync step needs every push before it has any reply, so there turns gain nothing.
    queued = shard.is_async and sum(piece.size for piece in pieces) >= LEAST_BYTES
    exact = False
    with shard.turns.lane() as pace:
        while True:
            request = decode_exchange(reader.header())
            present = request.push.present if request.push else b""
            if pushes := len(present) == len(layout.counts):
                with shard.turns.take(pace, PUSH) if queued else nullcontext():
                    gradients.unpack(present, codec, reader.fill)
            if codec.compresses and request.exact != exact:
                exact = request.exact
                lane.outlet.seen.fill(-1)  # the trainer has the weights in the other form
            back = EXACT if exact else codec
            reply, rows = _answer(shard, lane, request, reader.fill, codec, back)
            tensors = chain(weights.pack(reply.changed, back), rows)
            with shard.turns.take(pace, REPLY) if queued and pushes else nullcontext():
                yield from frames.chunks(encode(reply), tensors)


def _answer(
    shard: Shard,
    lane: LaneState,
    request: Exchange,
    fill: Fill,
    inward: Codec,
    outward: Codec,
) -> tuple[Reply, Iterable[memoryview]]:
    rows = read_rows(request.rows, fill, inward) if request.rows else ()
    if rows and not request.push:
        reply, values = shard.look_up(lane, rows[0])
        return reply, outward.pack([raw(values)])
    reply, changed = shard.exchange(lane, request, rows)
    if not changed:
        return reply, ()
    reply.rows = headers(changed)
    return reply, payload(changed, outward)


class Doorbell:
    """Serves shared-memory lanes on an abstract Unix socket, which leaves no file behind."""

    def __init__(self, shard: Shard, transport: str, proof: Callable[[], str]) -> None:
        self._shard, self._proof = shard, proof
        offered = transport == "auto" and sys.platform == "linux"
        self.name = f"shoal-{secrets.token_hex(16)}" if offered else ""
        if self.name:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind("\0" + self.name)
            self._listener.listen()
            threading.Thread(target=self._accept, name="shoal-doorbell", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # out of descriptors, for now
                time.sleep(RETRY_SECONDS)
                continue
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, requests: socket.socket) -> None:
        """The first request brings two descriptors: the memory, and a socket for the replies."""
        with requests, suppress(EOFError, OSError), ExitStack() as received:
            if not _is_own_user(requests):
                return
            data, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 2)
            for descriptor in descriptors:
                received.callback(os.close, descriptor)
            if len(descriptors) != 2 or not stat.S_ISSOCK(os.fstat(descriptors[1]).st_mode):
                return
            reader = frames.SocketReader(requests, data)
            with socket.fromfd(descriptors[1], socket.AF_UNIX, socket.SOCK_STREAM) as replies:
                try:
                    lane = self._open(pb.Fence.FromString(reader.header()), descriptors[0])
                    received.close()
                    self._exchange_forever(lane, reader, replies)
                except _REFUSALS as error:
                    frames.send(replies, _refusal(error), ())

    def _open(self, fence: pb.Fence, descriptor: int) -> LaneState:
        if not proves(fence.proof, self._proof()):
            raise RefusedError(WRONG_TOKEN)
        size = 2 * self._shard.share(fence)[0].size
        if not shared_memory.is_sealed(descriptor):
            raise RefusedError("the lane's memory is not sealed")
        if os.fstat(descriptor).st_size != size:
            raise RefusedError("the lane's memory is for a model with other tensors")
        return self._shard.open_lane(fence, shared_memory.view(descriptor, size))

    def _exchange_forever(
        self, lane: LaneState, reader: frames.SocketReader, replies: socket.socket
    ) -> None:
        shard, fill = self._shard, reader.fill
        frames.widen(replies)
        frames.send(replies, _OPENED, ())
        while True:
            reply, rows = _answer(shard, lane, decode_exchange(reader.header()), fill, EXACT, EXACT)
            frames.send(replies, encode(reply), rows)


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    user: int = struct.unpack("iII", credentials)[1]
    return user == os.geteuid()
