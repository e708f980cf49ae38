"""A master's or shard's gRPC server, and its place among the job's members."""

from grpc_health.v1 import health, health_pb2_grpc

from shoal.cluster.membership import Membership
from shoal.cluster.net import addresses, rpc
from shoal.cluster.net.access import TOKEN_REMEDY, Access
from shoal.cluster.net.guard import Guard
from shoal.cluster.net.prometheus import Collect, serve_metrics
from shoal.cluster.store.interface import Store
from shoal.errors import ShoalError
from shoal.process.settings import Settings
from shoal.process.signals import leave_on_signal


class Server:
    """Add services to `grpc`, and then call `start`."""

    def __init__(self, settings: Settings, role: str, store: Store) -> None:
        host = addresses.split(settings.listening)[0]
        if not (settings.token or settings.insecure or addresses.is_loopback(host)):
            raise ShoalError(
                f"Listening on {host!r} with no token would let anyone there change the model. "
                f"{TOKEN_REMEDY}; `openssl rand -hex 32` makes one. Or pass --insecure."
            )
        self._settings = settings
        self.access = Access(settings)
        self.grpc = rpc.new_server(Guard(lambda: self.membership.id, self.proof))
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self.grpc)
        port = self.access.bind(self.grpc, settings.listening)
        if settings.advertise:
            port = addresses.split(settings.advertise)[1] or port
        address = addresses.join(addresses.advertised_host(settings), port)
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
