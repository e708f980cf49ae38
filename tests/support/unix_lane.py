"""The opening of a shared-memory lane, by hand."""

import socket
from contextlib import contextmanager

from shoal.lane import frames, shared_memory


@contextmanager
def ring(name, fence, size, create=shared_memory.create):
    """Yields the socket for requests, and a reader of the replies."""
    replies, theirs = socket.socketpair()
    with socket.socket(socket.AF_UNIX) as requests, replies:
        with theirs, open(create(size), "rb") as memory:
            requests.connect("\0" + name)
            opening = frames.frame(fence.SerializeToString())
            socket.send_fds(requests, [opening], [memory.fileno(), theirs.fileno()])
        yield requests, frames.SocketReader(replies)
