"""The shard's end of both lanes."""

import fcntl
import mmap
import os
import secrets
import socket
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import grpc
from google.protobuf.message import DecodeError

from shoal.cluster import frames
from shoal.cluster.layout import lazy_memory, selector
from shoal.cluster.rows import headers, payload, raw, read_rows
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.shard import LaneState, RefusedError, Shard

_OPENED = pb.Reply().SerializeToString()


def _refusal(error: Exception) -> bytes:
    return pb.Reply(refusal=str(error)).SerializeToString()


def stream_handler(shard: Shard) -> grpc.GenericRpcHandler:
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(
        lambda requests, _: serve_stream(shard, requests)
    )
    return grpc.method_handlers_generic_handler(frames.LANE_SERVICE, {frames.LANE_METHOD: handler})


def serve_stream(shard: Shard, requests: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from _exchange_chunks(shard, frames.ChunkReader(requests))
    except (RefusedError, DecodeError) as error:
        yield from frames.chunks(_refusal(error), ())
    except (EOFError, grpc.RpcError):
        return


def _exchange_chunks(shard: Shard, reader: frames.ChunkReader) -> Iterator[bytes]:
    fence = pb.Fence.FromString(reader.header())
    layout, pieces = shard.share(fence)
    memory = lazy_memory(2 * layout.size)
    weights, gradients = selector(memory, pieces), selector(memory[layout.size :], pieces)
    lane = shard.open_lane(fence, memory)
    yield from frames.chunks(_OPENED, ())
    while True:
        request = pb.Exchange.FromString(reader.header())
        if len(present := request.push.present) == len(layout.counts):
            reader.fill(gradients(present))
        reply, rows = _answer(shard, lane, request, reader)
        yield from frames.chunks(reply.SerializeToString(), [*weights(reply.changed), *rows])


def _answer(
    shard: Shard,
    lane: LaneState,
    request: pb.Exchange,
    reader: frames.ChunkReader | frames.SocketReader,
) -> tuple[pb.Reply, Sequence[memoryview]]:
    rows = read_rows(request.rows, reader.fill) if request.rows else []
    if rows and not request.HasField("push"):
        return pb.Reply(), [raw(shard.look_up(lane, rows[0]))]
    reply, changed = shard.exchange(lane, request, rows)
    if not changed:
        return reply, ()
    reply.rows.extend(headers(changed))
    return reply, payload(changed)


class Doorbell:
    """Serves shared-memory lanes on an abstract Unix socket, which leaves no file behind."""

    def __init__(self, shard: Shard, transport: str) -> None:
        self._shard = shard
        offered = transport == "auto" and sys.platform == "linux"
        self.name = f"shoal-{secrets.token_hex(16)}" if offered else ""
        if self.name:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind("\0" + self.name)
            self._listener.listen()
            threading.Thread(target=self._accept, name="shoal-doorbell", daemon=True).start()

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(EOFError, OSError):
            try:
                self._exchange_forever(connection)
            except (RefusedError, DecodeError) as error:
                connection.sendall(frames.frame(_refusal(error)))

    def _exchange_forever(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            raise RefusedError("shared memory is only for the shard's own user")
        data, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 1)
        reader = frames.SocketReader(connection, data)
        try:
            fence = pb.Fence.FromString(reader.header())
            memory = _map(descriptors, 2 * self._shard.share(fence)[0].size)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        shard, lane = self._shard, self._shard.open_lane(fence, memory)
        frames.widen(connection)
        connection.sendall(frames.frame(_OPENED))
        while True:
            reply, rows = _answer(shard, lane, pb.Exchange.FromString(reader.header()), reader)
            frames.send(connection, reply.SerializeToString(), rows)


def _map(descriptors: list[int], size: int) -> memoryview:
    # Memory that could shrink under a kernel would kill the shard with SIGBUS.
    if not descriptors or not fcntl.fcntl(descriptors[0], fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
        raise RefusedError("the lane's memory is not sealed")
    if os.fstat(descriptors[0]).st_size != size:
        raise RefusedError("the lane's memory is for a model with other tensors")
    return memoryview(mmap.mmap(descriptors[0], size))
