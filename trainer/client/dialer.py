"""Opens the fastest kind of lane to a shard that works.

Trying is the test: two containers may have one host name and no memory in common, and a firewall
may let only gRPC's port through.
"""

from collections.abc import Callable
from contextlib import suppress

from shoal.cluster.net import addresses
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.lane import sockets
from shoal.lane.payload import Spans
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Job, Member, Spec
from shoal.proto.pserver_pb2 import DoorbellReply, Fence
from shoal.trainer.client.lanes import Lane, StreamLane, TcpLane, UnixLane

_DOORBELL_SECONDS = 10.0


class Dialer:
    def __init__(self, peers: Peers, settings: Settings, spec: Spec, compression: str) -> None:
        self._peers, self._compression = peers, compression
        self._transport = settings.transport if sockets.SUPPORTED else "grpc"
        # Shared memory rounds nothing, and a sync job's bits must not depend on the lane.
        self._must_round = bool(spec.compression)
        # The generation in which a TCP port was out of reach. Each try may take seconds.
        self._gave_up_in = 0

    def may_share(self, job: Job) -> bool:
        return self._transport == "auto" and not (self._must_round or job.grpc_only or job.tcp_only)

    def open(
        self,
        job: Job,
        shard: Member,
        shared: int | None,
        spans: tuple[Spans, Spans],
        add: Callable[[Lane], None],
    ) -> None:
        """`add` takes a lane once the shard has accepted it. Both raise CallError."""
        fence, trouble = Fence(shard=shard.id, generation=job.generation), None
        offer = self._ring(job, shard, fence)
        if offer.socket and shared is not None:
            proven = Fence(proof=self._peers.proof(shard))
            proven.MergeFrom(fence)
            with suppress(OSError, CallError):
                return add(UnixLane(offer.socket, proven, shared))
        fence.compression = self._compression
        if offer.port and job.generation != self._gave_up_in:
            try:
                return add(TcpLane(addresses.split(shard.address)[0], offer, fence, *spans))
            except (OSError, CallError) as error:
                trouble = error
        add(StreamLane(self._peers, shard, fence, *spans))
        if trouble:  # since gRPC works, it is the port's
            if not self._gave_up_in:
                log.warning(
                    "cannot reach the TCP lane of %s, on port %d (%s), and uses gRPC, which is slower; "
                    "give shards a --tcp-port that is open",
                    *(shard.address, offer.port, trouble),
                )
            self._gave_up_in = job.generation
        return None

    def _ring(self, job: Job, shard: Member, fence: Fence) -> DoorbellReply:
        if self._transport == "grpc" or job.grpc_only:
            return DoorbellReply()
        call = self._peers.call(shard, "Doorbell", fence, _DOORBELL_SECONDS)
        offers: list[DoorbellReply] = self._peers.gather(
            [(shard, call)], lambda view: view.serves(job.generation)
        )
        return offers[0]
