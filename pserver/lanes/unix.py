"""Serves shared-memory lanes, whose headers and rows go through Unix sockets."""

import os
import secrets
import socket
import stat
import struct
from collections.abc import Callable
from contextlib import ExitStack

from shoal.cluster.net.access import WRONG_TOKEN, proves
from shoal.lane import frames, shared_memory, sockets
from shoal.proto.pserver_pb2 import Fence
from shoal.pserver.lanes.requests import replies
from shoal.pserver.lanes.server import accept_in_background, send_all
from shoal.pserver.refusal import RefusedError
from shoal.pserver.shard import Shard


class UnixServer:
    """Its socket is abstract, so it leaves no file behind."""

    def __init__(self, shard: Shard, proof: Callable[[], str]) -> None:
        self._shard, self._proof = shard, proof
        self.name = f"shoal-{secrets.token_hex(16)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("\0" + self.name)
        listener.listen()
        accept_in_background(listener, self._serve)

    def _serve(self, requests: socket.socket) -> None:
        """The first request brings two descriptors: the memory, and a socket for the replies."""
        if not _is_own_user(requests):
            return
        data, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 2)
        with ExitStack() as received:
            for descriptor in descriptors:
                received.callback(os.close, descriptor)
            if len(descriptors) != 2 or not stat.S_ISSOCK(os.fstat(descriptors[1]).st_mode):
                return

            def shared(fence: Fence) -> memoryview:
                with received:
                    return self._map(fence, descriptors[0])

            with socket.fromfd(descriptors[1], socket.AF_UNIX, socket.SOCK_STREAM) as sink:
                sockets.widen(sink)
                send_all(sink, replies(self._shard, frames.SocketReader(requests, data), shared))

    def _map(self, fence: Fence, descriptor: int) -> memoryview:
        if not proves(fence.proof, self._proof()):
            raise RefusedError(WRONG_TOKEN)
        size = 2 * self._shard.share(fence)[0].size
        if not shared_memory.is_sealed(descriptor):
            raise RefusedError("the lane's memory is not sealed")
        if os.fstat(descriptor).st_size != size:
            raise RefusedError("the lane's memory is for a model with other tensors")
        return shared_memory.view(descriptor, size)


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    user: int = struct.unpack("iII", credentials)[1]
    return user == os.geteuid()
