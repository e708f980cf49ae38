"""The store that a job's head serves, as its other nodes and the commands call it."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from shoal.cluster.net import rpc
from shoal.cluster.net.access import ADDRESSEE, PROOF, Access
from shoal.cluster.store.interface import CredentialsError, Entry, Snapshot, StoreError
from shoal.proto import store_pb2 as pb
from shoal.proto.job_pb2 import Member
from shoal.proto.store_pb2_grpc import StoreStub

_REDIAL_SECONDS = 1.0


def head_at(address: str) -> Member:
    """Whom a call is addressed to, and its proof is made for."""
    return Member(id=f"head at {address}", address=address)


class _Line(NamedTuple):
    head: Member
    channel: grpc.Channel
    stub: StoreStub
    opened: float


class HeadStore:
    def __init__(self, locate: Callable[[], str], access: Access, timeout: float) -> None:
        """`locate` gives the head's address, and is asked again after a failure: heads move."""
        self._locate, self._access, self._timeout = locate, access, timeout
        self._line: _Line | None = None
        self._closed = False
        self._lock = threading.Lock()

    def read(self) -> Snapshot:
        reply = self._call("Read", pb.Nothing())
        entries = {e.key: Entry(e.value, e.revision, e.lease) for e in reply.entries}
        return Snapshot(reply.revision, entries)

    def write(
        self, key: str, value: bytes | None, *, lease: int = 0, expect: Mapping[str, int] = {}
    ) -> int | None:
        request = pb.WriteRequest(key=key, value=value, lease=lease, expect=expect)
        return int(self._call("Write", request).revision) or None

    def wait(self, revision: int, timeout: float) -> None:
        self._call("Wait", pb.WaitRequest(revision=revision, timeout=timeout), timeout)

    def grant(self, ttl: float) -> int:
        return int(self._call("Grant", pb.GrantRequest(ttl=ttl)).id)

    def renew(self, lease: int) -> bool:
        return bool(self._call("Renew", pb.Lease(id=lease)).alive)

    def revoke(self, lease: int) -> None:
        self._call("Revoke", pb.Lease(id=lease))

    def close(self) -> None:
        self._closed = True
        if line := self._line:
            self._hang_up(line)

    def _call(self, method: str, request: Message, longer: float = 0.0) -> Any:
        line = self._dial()
        metadata = (ADDRESSEE, line.head.id), (PROOF, self._access.proof(line.head, ""))
        try:
            return getattr(line.stub, method)(request, self._timeout + longer, metadata)
        except ValueError:  # grpc's word for a closed channel
            raise StoreError(f"cannot reach the head at {line.head.address}") from None
        except grpc.RpcError as error:
            if time.monotonic() > line.opened + _REDIAL_SECONDS:
                self._hang_up(line)
            raise self._explain(line.head.address, error) from None

    def _dial(self) -> _Line:
        with self._lock:
            if self._closed:
                raise StoreError("the store is closed")
            if not self._line:
                channel = self._access.channel(address := self._locate())
                self._line = _Line(head_at(address), channel, StoreStub(channel), time.monotonic())
            return self._line

    def _hang_up(self, line: _Line) -> None:
        with self._lock:
            if self._line is line:
                self._line = None
        line.channel.close()

    def _explain(self, address: str, error: grpc.RpcError) -> StoreError:
        why, certificates = rpc.explain(error), self._access.certificates
        match error.code():
            case grpc.StatusCode.UNAUTHENTICATED:
                return CredentialsError(
                    f"the head at {address} has another token. Give every node the same "
                    "SHOAL_TOKEN or --token-file or, with neither, a --dir that they all see"
                )
            case grpc.StatusCode.FAILED_PRECONDITION:
                return CredentialsError(
                    f"the process at {address} was not started as the head of that address. Give "
                    "every node the same --head"
                )
            case rpc.STORAGE_FAILED:
                return StoreError(f"the head {why}")
        if certificates and (cause := certificates.explain(why, address, self._access.tls_name)):
            return CredentialsError(f"cannot use the head at {address}: {cause}")
        if not certificates and "Socket closed" in why:
            why = "it closed the connection, as it does if it ends, or if only it has --tls-*"
        return StoreError(f"cannot reach the head at {address} ({why})")
