"""Serves the store in a job's folder to its other nodes, behind the token and TLS."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import grpc

from shoal.cluster.net import addresses, rpc
from shoal.cluster.net.access import Access, proof_for
from shoal.cluster.net.guard import Guard
from shoal.cluster.store.head import head_at
from shoal.cluster.store.interface import Store, StoreError
from shoal.cluster.watcher import Watcher
from shoal.process.settings import Settings
from shoal.proto import store_pb2 as pb
from shoal.proto import store_pb2_grpc


@contextmanager
def serve_store(store: Store, settings: Settings) -> Iterator[str]:
    """Yield the head's address. What --head leaves open is found as it is for a master."""
    assert settings.head
    (host, port), listen = addresses.split(settings.head), addresses.split(settings.listening)[0]
    server = rpc.new_server(Guard(lambda: head.id, lambda: proof_for(settings.token, head)))
    port = Access(settings).bind(server, addresses.join(listen, port), "--head")
    if addresses.is_wildcard(host):
        host = addresses.advertised_host(settings)
    head = head_at(addresses.join(host, port))
    with closing(Watcher(store)) as watcher, closing(_Service(watcher)) as service:
        store_pb2_grpc.add_StoreServicer_to_server(service, server)
        watcher.start()
        server.start()
        try:
            yield head.address
        finally:
            server.stop(None)


class _Service(store_pb2_grpc.StoreServicer):
    """One watcher looks for changes on behalf of all callers."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._closed = watcher, False
        self._last = pb.Snapshot()  # every process reads each revision

    def Read(self, request: pb.Nothing, context: grpc.ServicerContext) -> pb.Snapshot:
        with self._store(context) as store:
            revision, entries = store.read()
        if (reply := self._last).revision != revision:
            listed = (pb.Snapshot.Entry(key=key, **e._asdict()) for key, e in entries.items())
            reply = self._last = pb.Snapshot(revision=revision, entries=listed)
        return reply

    def Write(self, request: pb.WriteRequest, context: grpc.ServicerContext) -> pb.WriteReply:
        value = request.value if request.HasField("value") else None
        with self._store(context) as store:
            revision = store.write(request.key, value, lease=request.lease, expect=request.expect)
        return pb.WriteReply(revision=revision or 0)

    def Wait(self, request: pb.WaitRequest, context: grpc.ServicerContext) -> pb.Nothing:
        watcher = self._watcher
        watcher.wait_for(
            lambda: watcher.view.snapshot.revision > request.revision or self._closed,
            request.timeout,
        )
        return pb.Nothing()

    def Grant(self, request: pb.GrantRequest, context: grpc.ServicerContext) -> pb.Lease:
        with self._store(context) as store:
            return pb.Lease(id=store.grant(request.ttl))

    def Renew(self, request: pb.Lease, context: grpc.ServicerContext) -> pb.RenewReply:
        with self._store(context) as store:
            return pb.RenewReply(alive=store.renew(request.id))

    def Revoke(self, request: pb.Lease, context: grpc.ServicerContext) -> pb.Nothing:
        with self._store(context) as store:
            store.revoke(request.id)
        return pb.Nothing()

    def close(self) -> None:
        with self._watcher.changing():
            self._closed = True

    @contextmanager
    def _store(self, context: grpc.ServicerContext) -> Iterator[Store]:
        try:
            yield self._watcher.store
        except StoreError as error:
            context.abort(rpc.STORAGE_FAILED, str(error))
