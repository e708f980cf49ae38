"""Serves shared-memory lanes, whose headers and rows go through Unix sockets."""

import os
import secrets
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from shoal.cluster.net.access import WRONG_TOKEN, proves
from shoal.cluster.watcher import RETRY_SECONDS
from shoal.lane import frames, shared_memory
from shoal.lane.headers import decode_exchange, encode
from shoal.lane.payload import EXACT
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.lanes.requests import OPENED, REFUSALS, answer, refusal
from shoal.pserver.refusal import RefusedError
from shoal.pserver.shard import LaneState, Shard


class UnixServer:
    """Its socket is abstract, so it leaves no file behind."""

    def __init__(self, shard: Shard, transport: str, proof: Callable[[], str]) -> None:
        self._shard, self._proof = shard, proof
        offered = transport == "auto" and sys.platform == "linux"
        self.name = f"shoal-{secrets.token_hex(16)}" if offered else ""
        if self.name:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind("\0" + self.name)
            self._listener.listen()
            threading.Thread(target=self._accept, name="shoal-unix", daemon=True).start()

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
                except REFUSALS as error:
                    frames.send(replies, refusal(error), ())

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
        frames.send(replies, OPENED, ())
        while True:
            reply, rows = answer(shard, lane, decode_exchange(reader.header()), fill, EXACT, EXACT)
            frames.send(replies, encode(reply), rows)


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    user: int = struct.unpack("iII", credentials)[1]
    return user == os.geteuid()
