"""A master's or shard's gRPC server, and its place among the job's members."""

import logging
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from shoal.cluster.membership import Membership
from shoal.cluster.net import addresses, rpc
from shoal.cluster.net.access import ADDRESSEE, PROOF, TOKEN_REMEDY, WRONG_TOKEN, Access, proves
from shoal.cluster.net.prometheus import Collect, serve_metrics
from shoal.cluster.store.interface import Store
from shoal.cluster.watcher import Notice
from shoal.errors import ShoalError
from shoal.process.settings import Settings
from shoal.process.signals import leave_on_signal


class Server:
    """Add services to `grpc`, and then call `start`."""

    def __init__(self, settings: Settings, role: str, store: Store) -> None:
        host = addresses.split(settings.listen)[0]
        if not (settings.token or settings.insecure or addresses.is_loopback(host)):
            raise ShoalError(
                f"Listening on {host!r} with no token would let anyone there change the model. "
                f"{TOKEN_REMEDY}; `openssl rand -hex 32` makes one. Or pass --insecure."
            )
        self._settings = settings
        self.access = Access(settings)
        self.grpc = rpc.new_server(_Guard(self))
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self.grpc)
        port = self._bind()
        given, given_port = addresses.split(settings.advertise or addresses.join(host, 0))
        address = addresses.join(addresses.reachable(given, settings), given_port or port)
        self.membership = Membership(store, role, settings.lease_ttl, address)
        self.membership.member.tls = bool(self.access.certificates)

    def proof(self) -> str:
        """What callers must show. A process that has no token takes that of the job's launcher."""
        if self._settings.insecure and not self._settings.token:
            return ""
        return self.access.proof(self.membership.member, self.membership.view.job.dir)

    def start(self, collect: Collect) -> None:
        if self._settings.metrics:
            self.membership.member.metrics = serve_metrics(self._settings, collect)
        self.grpc.start()
        leave_on_signal(self.membership.announce_leaving)
        self.membership.start()

    def close(self) -> None:
        self.membership.close()
        self.grpc.stop(None)

    def _bind(self) -> int:
        listen, certificates = self._settings.listen, self.access.certificates
        try:
            if certificates:
                return self.grpc.add_secure_port(listen, certificates.for_server())
            return self.grpc.add_insecure_port(listen)
        except RuntimeError:
            raise ShoalError(
                f"Cannot listen on {listen!r}. Give --listen an address of this machine and a free port."
            ) from None


class _Guard(grpc.ServerInterceptor):
    """Stands before every method but the health checks, and reads no message of a call it refuses."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._refused = Notice(logging.WARNING, after=0)

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], call: grpc.HandlerCallDetails
    ) -> Any:
        metadata, id = dict(call.invocation_metadata), self._server.membership.id
        if metadata.get(ADDRESSEE, id) != id:
            return _refusing(
                grpc.StatusCode.FAILED_PRECONDITION, "another process now has this address"
            )
        is_open = call.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_open or proves(metadata.get(PROOF, ""), self._server.proof()):
            return continuation(call)
        self._refused.show("refuses a caller whose token is missing, or is not this process's")
        return _refusing(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)


def _refusing(code: grpc.StatusCode, why: str) -> Any:
    return grpc.stream_unary_rpc_method_handler(lambda _, context: context.abort(code, why))
