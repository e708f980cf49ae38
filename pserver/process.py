"""A shard's process, from its start to its exit."""

import sys

from shoal.cluster import lifeline, memory, rpc
from shoal.cluster.exits import GRACE_SECONDS, exit_code, leave_on_signal
from shoal.cluster.job_dir import open_store
from shoal.cluster.membership import Membership
from shoal.cluster.settings import Settings
from shoal.cluster.view import PSERVER
from shoal.proto import pserver_pb2_grpc
from shoal.pserver import kernels
from shoal.pserver.lanes import Doorbell, stream_handler
from shoal.pserver.service import ShardService
from shoal.pserver.shard import Shard


def run_pserver(settings: Settings) -> int:
    store = open_store(settings)
    server, address = rpc.open_server(settings.listen)
    # numba would load SciPy's BLAS, which no kernel uses, at the cost of tens of megabytes.
    sys.modules.setdefault("scipy.linalg", None)  # type: ignore[arg-type]
    kernels.compile_all()
    membership = Membership(store, PSERVER, settings.lease_ttl, address)

    def max_memory(slots: int) -> int:
        sharers = slots if lifeline.held() else 1  # a launcher's shards have one container
        return settings.max_memory or memory.default_limit() // sharers

    shard = Shard(membership.id, max_memory)
    pserver_pb2_grpc.add_ShardServicer_to_server(
        ShardService(shard, Doorbell(shard, settings.transport).name), server
    )
    server.add_generic_rpc_handlers([stream_handler(shard)])
    server.start()
    leave_on_signal(membership)
    membership.start()
    try:
        serve(membership)
        return exit_code(membership)
    finally:
        membership.close()
        server.stop(None)


def serve(membership: Membership) -> None:
    """Return when the job is over or, if the shard was told to leave, its work is saved."""
    while not membership.wait_for(lambda: membership.over or membership.leaving, 1.0):
        membership.say_waiting()

    def released() -> bool:
        view = membership.view
        in_slot = any(shard.id == membership.id for shard in view.job.shards)
        return membership.over or membership.found_ended or not in_slot or not view.master

    membership.wait_for(released, GRACE_SECONDS)
