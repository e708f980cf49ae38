"""The store on etcd, through its v3 gRPC API."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
from google.protobuf.message import Message

from shoal.cluster import rpc
from shoal.cluster.store import Entry, Snapshot, StoreError
from shoal.proto import etcd_pb2 as pb

_M = TypeVar("_M", bound=Message)
# Without this, a member that is cut off from its peers keeps a watch open and silent.
_NEED_LEADER = (("hasleader", "true"),)
_QUOTA_REMEDY = (
    "its quota is full. Run `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`, "
    "and start etcd with --auto-compaction-retention"
)


class _LeaseEnded(StoreError):
    pass


class EtcdStore:
    """Calls one endpoint until it fails, and then the next."""

    def __init__(self, endpoints: Sequence[str], job: str, timeout: float) -> None:
        self._endpoints, self._timeout = endpoints, timeout
        self._channels = [rpc.open_channel(endpoint) for endpoint in endpoints]
        self._current = 0
        self._watches: set[Any] = set()
        self._lock = threading.Lock()
        # Quoting keeps "/" out of the name, so no job's prefix is a prefix of another's.
        self._prefix = f"/shoal/{quote(job, safe='', errors='surrogateescape')}/".encode()
        self._prefix_end = self._prefix[:-1] + b"0"

    def read(self) -> Snapshot:
        request = pb.RangeRequest(key=self._prefix, range_end=self._prefix_end)
        reply = self._call("KV/Range", request, pb.RangeResponse)
        entries = {
            kv.key.removeprefix(self._prefix).decode(): Entry(kv.value, kv.mod_revision, kv.lease)
            for kv in reply.kvs
        }
        return Snapshot(reply.header.revision, entries)

    def write(
        self, key: str, value: bytes | None, *, lease: int = 0, expect: Mapping[str, int] = {}
    ) -> int | None:
        request, full_key = pb.TxnRequest(), self._prefix + key.encode()
        for other, revision in expect.items():
            other_key = self._prefix + other.encode()
            request.compare.add(target=pb.Compare.MOD, key=other_key, mod_revision=revision)
        if value is None:
            request.success.add(delete=pb.RangeRequest(key=full_key))
        else:
            request.success.add(put=pb.PutRequest(key=full_key, value=value, lease=lease))
        try:
            reply = self._call("KV/Txn", request, pb.TxnResponse)
        except _LeaseEnded:
            return None
        return reply.header.revision if reply.succeeded else None

    def wait(self, revision: int, timeout: float) -> None:
        # A new watch each time, followed by a read, needs no resuming after a compaction.
        create = pb.WatchRequest.Create(
            key=self._prefix, range_end=self._prefix_end, start_revision=revision + 1
        )
        with self._endpoint() as channel:
            watch = self._stream(channel, "Watch/Watch", pb.WatchRequest(create=create), timeout)
            with self._lock:
                self._watches.add(watch)
            try:
                for reply in map(pb.WatchResponse.FromString, watch):
                    if reply.events or reply.canceled:
                        return
            except grpc.RpcError as error:
                if error.code() not in (
                    grpc.StatusCode.DEADLINE_EXCEEDED,
                    grpc.StatusCode.CANCELLED,
                ):
                    raise
            finally:
                watch.cancel()
                with self._lock:
                    self._watches.discard(watch)

    def grant(self, ttl: float) -> int:
        request = pb.GrantRequest(ttl=math.ceil(ttl))
        return self._call("Lease/LeaseGrant", request, pb.LeaseResponse).id

    def renew(self, lease: int) -> bool:
        request = pb.LeaseRequest(id=lease)
        return self._call("Lease/LeaseKeepAlive", request, pb.LeaseResponse).ttl > 0

    def revoke(self, lease: int) -> None:
        try:
            self._call("Lease/LeaseRevoke", pb.LeaseRequest(id=lease), pb.LeaseResponse)
        except _LeaseEnded:
            return

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _call(self, method: str, request: Message, reply: type[_M]) -> _M:
        """Try each endpoint once. Repeating is safe: a write compares, or sets the same value."""
        for tries_left in reversed(range(len(self._channels))):
            try:
                with self._endpoint() as channel:
                    # On the wire, a stream of one message each way is a unary call.
                    (answer,) = self._stream(channel, method, request, self._timeout)
                    return reply.FromString(answer)
            except StoreError as error:
                if isinstance(error, _LeaseEnded) or not tries_left:
                    raise
        raise AssertionError("no endpoints")

    @staticmethod
    def _stream(channel: grpc.Channel, method: str, request: Message, timeout: float) -> Any:
        call: Any = channel.unary_stream(f"/etcdserverpb.{method}")
        return call(request.SerializeToString(), timeout=timeout, metadata=_NEED_LEADER)

    @contextmanager
    def _endpoint(self) -> Iterator[grpc.Channel]:
        used = self._current
        try:
            yield self._channels[used]
        except ValueError as error:  # grpc's word for a closed channel
            raise StoreError(f"etcd: {error}") from None
        except grpc.RpcError as error:
            details = error.details() or ""
            if "lease not found" in details:
                raise _LeaseEnded from None
            if "database space exceeded" in details:
                raise StoreError(f"etcd refuses writes: {_QUOTA_REMEDY}") from None
            self._move_on(used)
            where = ", ".join(self._endpoints)
            raise StoreError(f"cannot reach etcd at {where} ({rpc.explain(error)})") from None

    def _move_on(self, failed: int) -> None:
        with self._lock:
            if self._current == failed:
                self._current = (failed + 1) % len(self._channels)
                for watch in self._watches:
                    watch.cancel()
