"""The shard's end of both lanes."""

import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain

import grpc
from google.protobuf.message import DecodeError

from shoal.cluster import frames, shared_memory
from shoal.cluster.access import WRONG_TOKEN, proves
from shoal.cluster.layout import lazy_memory
from shoal.cluster.rows import headers, payload, raw, read_rows
from shoal.cluster.watcher import RETRY_SECONDS
from shoal.cluster.wire import COMPRESSIONS, EXACT, Codec, Fill, Spans
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.shard import LaneState, RefusedError, Shard
from shoal.pserver.turns import LEAST_BYTES, PUSH, REPLY

_OPENED = pb.Reply().SerializeToString()
_REFUSALS = (RefusedError, DecodeError, MemoryError)


def _refusal(error: Exception) -> bytes:
    return pb.Reply(refusal=str(error) or "out of memory").SerializeToString()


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
            request = pb.Exchange.FromString(reader.header())
            if pushes := len(present := request.push.present) == len(layout.counts):
                with shard.turns.take(pace, PUSH) if queued else nullcontext():
                    gradients.unpack(present, codec, reader.fill)
            if codec.compresses and request.exact != exact:
                exact = request.exact
                lane.outlet.seen.fill(-1)  # the trainer has the weights in the other form
            back = EXACT if exact else codec
            reply, rows = _answer(shard, lane, request, reader.fill, codec, back)
            tensors = chain(weights.pack(reply.changed, back), rows)
            with shard.turns.take(pace, REPLY) if queued and pushes else nullcontext():
                yield from frames.chunks(reply.SerializeToString(), tensors)


def _answer(
    shard: Shard,
    lane: LaneState,
    request: pb.Exchange,
    fill: Fill,
    inward: Codec = EXACT,
    outward: Codec = EXACT,
) -> tuple[pb.Reply, Iterable[memoryview]]:
    rows = read_rows(request.rows, fill, inward) if request.rows else []
    if rows and not request.HasField("push"):
        reply, values = shard.look_up(lane, rows[0])
        return reply, outward.pack([raw(values)])
    reply, changed = shard.exchange(lane, request, rows)
    if not changed:
        return reply, ()
    reply.rows.extend(headers(changed))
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

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(EOFError, OSError):
            try:
                self._exchange_forever(connection)
            except _REFUSALS as error:
                connection.sendall(frames.frame(_refusal(error)))

    def _exchange_forever(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            raise RefusedError("shared memory is only for the shard's own user")
        data, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 1)
        reader = frames.SocketReader(connection, data)
        try:
            fence = pb.Fence.FromString(reader.header())
            if not proves(fence.proof, self._proof()):
                raise RefusedError(WRONG_TOKEN)
            memory = _map(descriptors, 2 * self._shard.share(fence)[0].size)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        shard, lane = self._shard, self._shard.open_lane(fence, memory)
        frames.widen(connection)
        connection.sendall(frames.frame(_OPENED))
        while True:
            reply, rows = _answer(shard, lane, pb.Exchange.FromString(reader.header()), reader.fill)
            frames.send(connection, reply.SerializeToString(), rows)


def _map(descriptors: list[int], size: int) -> memoryview:
    if not descriptors or not shared_memory.is_sealed(descriptors[0]):
        raise RefusedError("the lane's memory is not sealed")
    if os.fstat(descriptors[0]).st_size != size:
        raise RefusedError("the lane's memory is for a model with other tensors")
    return shared_memory.view(descriptors[0], size)
