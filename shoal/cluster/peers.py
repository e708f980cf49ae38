"""Calls to other members of the job."""

import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import grpc

from shoal.cluster import rpc
from shoal.cluster.view import View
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

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._open: dict[str, tuple[grpc.Channel, Any]] = {}
        self._lock = threading.Lock()

    def master(self, member: job_pb2.Member) -> master_pb2_grpc.MasterStub:
        return self._stub(member, master_pb2_grpc.MasterStub)  # type: ignore[no-any-return]

    def shard(self, member: job_pb2.Member) -> pserver_pb2_grpc.ShardStub:
        return self._stub(member, pserver_pb2_grpc.ShardStub)  # type: ignore[no-any-return]

    def gather(
        self,
        calls: Sequence[tuple[job_pb2.Member, "grpc._CallFuture[_Reply]"]],
        wanted: Callable[[View], bool],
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
            message = f"{whereabouts(member)}: {rpc.explain(error)}"
            raise rpc.CallError(message, error.code()) from None
        finally:
            for _, call in calls:
                call.cancel()

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1][0].close()

    def _stub(self, member: job_pb2.Member, kind: Callable[[grpc.Channel], Any]) -> Any:
        with self._lock:
            if member.id not in self._open:
                for gone in self._open.keys() - self._watcher.view.members.keys():
                    self._open.pop(gone)[0].close()
                channel = rpc.open_channel(member.address)
                self._open[member.id] = channel, kind(channel)
            return self._open[member.id][1]
