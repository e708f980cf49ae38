"""A shard's process, from its start to its exit."""

import math
import sys

from shoal.cluster.membership import Membership
from shoal.cluster.net import addresses
from shoal.cluster.server import Server
from shoal.cluster.view import ENDS, MASTER, PSERVER
from shoal.job.run import Run
from shoal.job.stores import open_store
from shoal.lane import sockets
from shoal.process import lifeline, memory
from shoal.process.allocator import keep_freed_memory
from shoal.process.settings import Settings
from shoal.proto import pserver_pb2_grpc
from shoal.pserver.lanes.stream import stream_handler
from shoal.pserver.lanes.tcp import TcpServer
from shoal.pserver.lanes.unix import UnixServer
from shoal.pserver.precompile import compile_dense
from shoal.pserver.service import ShardService
from shoal.pserver.shard import Shard
from shoal.update_rules.allowed import Allowed


def run_pserver(settings: Settings) -> int:
    keep_freed_memory(64 << 20, one_arena=True)  # the chunks that gRPC has in flight
    allowed = Allowed(settings.optimizers_allowed, lifeline.offers())
    server = Server(settings, PSERVER, open_store(settings))
    membership = server.membership
    # numba would load SciPy's BLAS, which no kernel uses, at the cost of tens of megabytes.
    sys.modules.setdefault("scipy.linalg", None)  # type: ignore[arg-type]
    compile_dense()

    def max_memory(slots: int) -> int:
        hosts = {node.pid_space for node in membership.view.nodes.values() if not node.idle}
        # A launcher's shards have one container.
        sharers = math.ceil(slots / max(1, len(hosts))) if lifeline.held() else 1
        return settings.max_memory or memory.default_limit() // sharers

    shard = Shard(membership.id, max_memory, allowed)
    pserver_pb2_grpc.add_ShardServicer_to_server(_service(shard, server, settings), server.grpc)
    server.grpc.add_generic_rpc_handlers([stream_handler(shard)])
    try:
        server.start(shard.figures)
        serve(membership, shard, settings.grace_period)
        return Run(membership).exit_status()
    finally:
        server.close()


def _service(shard: Shard, server: Server, settings: Settings) -> ShardService:
    if settings.transport == "grpc" or not sockets.SUPPORTED:
        return ShardService(shard)
    unix = UnixServer(shard, server.proof).name if settings.transport == "auto" else ""
    if server.access.certificates:  # the TCP lane has no TLS
        return ShardService(shard, unix)
    host = addresses.split(settings.listening)[0]
    return ShardService(shard, unix, TcpServer(shard, host, settings.tcp_port))


def serve(membership: Membership, shard: Shard, grace_period: float) -> None:
    """Return when the job is over or, if the shard was told to leave, its work is saved."""
    run = Run(membership)
    while not membership.wait_for(lambda: run.over or membership.leaving, 1.0):
        membership.say_waiting()
        if (view := membership.view).between_fits:
            shard.release(view.job.generation)

    def released() -> bool:
        view = membership.view
        in_slot = any(member.id == membership.id for member in view.job.shards)
        # A master that is not elected yet will be, and then saves.
        masters = any(member.role == MASTER for member in view.members.values())
        return view.job.state in ENDS or run.over or not in_slot or not masters

    membership.wait_for(released, grace_period)
