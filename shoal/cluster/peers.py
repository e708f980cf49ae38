"""Calls to other members of the job."""

import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from shoal.cluster.net import rpc
from shoal.cluster.net.access import ADDRESSEE, PROOF, Access
from shoal.cluster.view import MASTER, View
from shoal.cluster.watcher import Watcher
from shoal.proto import job_pb2, master_pb2_grpc, pserver_pb2_grpc

_Reply = TypeVar("_Reply")


def whereabouts(member: job_pb2.Member) -> str:
    """A member that does not answer, in words."""
    where = f"{member.id} at {member.address}"
    if member.host != socket.gethostname() and member.address.startswith(("127.", "[::1]")):
        where += f", which listens only on the loopback of {member.host!r} (start it with --listen)"
    return where


class Peers:
    """Keeps a channel to each member that has been called, for as long as it is a member."""

    def __init__(self, watcher: Watcher, access: Access) -> None:
        self._watcher, self.access = watcher, access
        self._open: dict[tuple[str, str], tuple[grpc.Channel, Any]] = {}
        self._lock = threading.Lock()

    def call(self, member: job_pb2.Member, method: str, request: Message, timeout: float) -> Any:
        """Start a call, for `gather` to wait for."""
        start = getattr(self._stub(member), method).future
        return start(request, timeout=timeout, metadata=self.metadata(member))

    def ask(self, member: job_pb2.Member, method: str, request: Message, timeout: float) -> Any:
        """Raises CallError."""
        return self.gather([(member, self.call(member, method, request, timeout))])[0]

    def proof(self, member: job_pb2.Member) -> str:
        return self.access.proof(member, self._watcher.view.job.dir)

    def metadata(self, member: job_pb2.Member) -> tuple[tuple[str, str], ...]:
        return (ADDRESSEE, member.id), (PROOF, self.proof(member))

    def gather(
        self,
        calls: Sequence[tuple[job_pb2.Member, "grpc._CallFuture[_Reply]"]],
        wanted: Callable[[View], bool] = lambda view: True,
    ) -> list[_Reply]:
        """Wait for calls, but only while the store shows a reason to: a paused peer never answers."""
        watcher, replies = self._watcher, []
        for _, call in calls:
            call.add_done_callback(lambda _: watcher.wake())
        try:
            watcher.wait_for(lambda: all(c.done() for _, c in calls) or not wanted(watcher.view))
            for member, call in calls:
                if not call.done():
                    raise rpc.CallError(f"{whereabouts(member)}: it is no longer part of the job")
                replies.append(call.result())
            return replies
        except grpc.RpcError as error:
            message = f"{whereabouts(member)}: {self.access.explain(member, error)}"
            raise rpc.CallError(message, error.code()) from None
        finally:
            for _, call in calls:
                call.cancel()

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1][0].close()

    def _stub(self, member: job_pb2.Member) -> Any:
        kind = master_pb2_grpc.MasterStub if member.role == MASTER else pserver_pb2_grpc.ShardStub
        with self._lock:
            # By address too, since a proof must go only where it is meant for.
            if (key := (member.id, member.address)) not in self._open:
                for gone in [k for k in self._open if k[0] not in self._watcher.view.members]:
                    self._open.pop(gone)[0].close()
                channel = self.access.channel(member.address)
                self._open[key] = channel, kind(channel)
            return self._open[key][1]
