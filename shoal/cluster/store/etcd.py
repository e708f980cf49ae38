"""The store on etcd, through its v3 gRPC API."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
from google.protobuf.message import Message

from shoal.cluster.net import rpc
from shoal.cluster.net.tls import Certificates
from shoal.cluster.store.interface import CredentialsError, Entry, Snapshot, StoreError
from shoal.process.settings import HTTPS
from shoal.proto import etcd_pb2 as pb

_M = TypeVar("_M", bound=Message)
# Without this, a member that is cut off from its peers keeps a watch open and silent.
_NEED_LEADER = ("hasleader", "true")
_LOGIN, _LOGIN_SECONDS = "Auth/Authenticate", 5.0
_QUOTA_REMEDY = (
    "its quota is full. Run `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`, "
    "and start etcd with --auto-compaction-retention"
)
# What etcd says of a token that has expired, is older than a change of users, or is not there.
_NOT_LOGGED_IN = ("invalid auth token", "revision of auth store is old", "user name is empty")
_REFUSALS = {
    "authentication failed": "the user or password. Check --etcd-user and SHOAL_ETCD_PASSWORD",
    "authentication is not enabled": "the user, since it has none. Leave out --etcd-user",
    "user name is empty": "callers who do not log in. Give --etcd-user and SHOAL_ETCD_PASSWORD",
    "permission denied": "this user. Grant it readwrite on the prefix /shoal/",
}


class _LeaseEnded(StoreError):
    pass


class _LoggedOut(StoreError):
    pass


class EtcdStore:
    """Calls one endpoint until it fails, and then the next."""

    def __init__(
        self,
        endpoints: Sequence[str],
        job: str,
        timeout: float,
        certificates: Certificates | None = None,
        login: tuple[str, str] | None = None,
    ) -> None:
        self._endpoints, self._timeout = endpoints, timeout
        self._certificates, self._login, self._token = certificates, login, ""
        self._credentials = certificates.for_channel() if certificates else None
        self._current = 0
        self._channel = self._open()
        self._closed = False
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
            try:
                for reply in map(pb.WatchResponse.FromString, watch):
                    if reply.events or reply.canceled:
                        return
            except grpc.RpcError as error:
                if error.code() not in (
                    grpc.StatusCode.DEADLINE_EXCEEDED,
                    grpc.StatusCode.CANCELLED,
                    grpc.StatusCode.UNAUTHENTICATED,  # the next read logs in again
                ):
                    raise
            finally:
                watch.cancel()

    def grant(self, ttl: float) -> int:
        request = pb.GrantRequest(ttl=math.ceil(ttl))
        return self._call("Lease/LeaseGrant", request, pb.LeaseResponse).id

    def renew(self, lease: int) -> bool:
        request = pb.LeaseRequest(id=lease)
        return self._call("Lease/LeaseKeepAlive", request, pb.LeaseResponse).ttl > 0

    def revoke(self, lease: int) -> None:
        with suppress(_LeaseEnded):
            self._call("Lease/LeaseRevoke", pb.LeaseRequest(id=lease), pb.LeaseResponse)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._channel.close()

    def _call(self, method: str, request: Message, reply: type[_M]) -> _M:
        """Try each endpoint once. Repeating is safe: a write compares, or sets the same value."""
        for tries_left in reversed(range(len(self._endpoints))):
            try:
                if self._token or not self._login:
                    with suppress(_LoggedOut):
                        return self._call_once(method, request, reply)
                self._log_in()
                return self._call_once(method, request, reply)
            except StoreError as error:
                if isinstance(error, _LeaseEnded) or not tries_left:
                    raise
        raise AssertionError("no endpoints")

    def _call_once(self, method: str, request: Message, reply: type[_M]) -> _M:
        # Checking a password is slow by design, and a job's processes tend to start together.
        timeout = _LOGIN_SECONDS if method == _LOGIN else self._timeout
        with self._endpoint() as channel:
            # On the wire, a stream of one message each way is a unary call.
            (answer,) = self._stream(channel, method, request, timeout)
            return reply.FromString(answer)

    def _log_in(self) -> None:
        assert self._login
        request = pb.AuthenticateRequest(name=self._login[0], password=self._login[1])
        self._token = self._call_once(_LOGIN, request, pb.AuthenticateResponse).token

    def _stream(self, channel: grpc.Channel, method: str, request: Message, timeout: float) -> Any:
        call: Any = channel.unary_stream(f"/etcdserverpb.{method}")
        token = [("token", self._token)] if self._token and method != _LOGIN else []
        return call(request.SerializeToString(), timeout=timeout, metadata=[_NEED_LEADER, *token])

    @contextmanager
    def _endpoint(self) -> Iterator[grpc.Channel]:
        with self._lock:
            used, channel = self._current, self._channel
        try:
            yield channel
        except ValueError as error:  # grpc's word for a closed channel
            raise StoreError(f"etcd: {error}") from None
        except grpc.RpcError as error:
            details = error.details() or ""
            if "lease not found" in details:
                raise _LeaseEnded from None
            if "database space exceeded" in details:
                raise StoreError(f"etcd refuses writes: {_QUOTA_REMEDY}") from None
            if self._login and any(sign in details for sign in _NOT_LOGGED_IN):
                raise _LoggedOut(details) from None
            if refused := next((text for sign, text in _REFUSALS.items() if sign in details), ""):
                raise CredentialsError(f"etcd refuses {refused}") from None
            self._move_on(channel)
            where = ", ".join(self._endpoints)
            why, address = rpc.explain(error), self._endpoints[used].removeprefix(HTTPS)
            if self._certificates and (cause := self._certificates.explain(details, address)):
                raise CredentialsError(f"cannot use etcd at {address}: {cause}") from None
            if not self._certificates and "Socket closed" in details:
                why = "it closed the connection, as it would if its URL should begin with https://"
            raise StoreError(f"cannot reach etcd at {where} ({why})") from None

    def _open(self) -> grpc.Channel:
        address = self._endpoints[self._current].removeprefix(HTTPS)
        return rpc.open_channel(address, credentials=self._credentials)

    def _move_on(self, failed: grpc.Channel) -> None:
        """Always to a new channel: one address may stand for several members, or for a new one."""
        with self._lock:
            if self._channel is not failed or self._closed:
                return
            self._current = (self._current + 1) % len(self._endpoints)
            self._channel = self._open()
        failed.close()  # which ends its watches
