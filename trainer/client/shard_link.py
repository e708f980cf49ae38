"""A trainer's calls to the shards, and what their last replies said."""

from collections.abc import Callable, Mapping, Sequence

from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import View
from shoal.lane.headers import Exchange, Reply
from shoal.proto import job_pb2
from shoal.tensors.blocks import Layout
from shoal.tensors.rows import Rows
from shoal.trainer.client.lanes import Lanes
from shoal.trainer.client.stopwatch import Stopwatch


class ShardLink:
    """After any failure it has no lanes, until `connect`."""

    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        spec: job_pb2.Spec,
        transport: str,
        compression: str,
        stopwatch: Stopwatch,
        on_weights: Callable[[Sequence[Reply]], None],
    ) -> None:
        self._membership, self._peers, self._layout = membership, peers, Layout(spec.tensors)
        # Shared memory rounds nothing, and a sync job's bits must not depend on the lane.
        self._transport = "grpc" if spec.compression else transport
        self._compression, self._stopwatch, self._on_weights = compression, stopwatch, on_weights
        self.lanes: Lanes | None = None
        self.generation = self.step = 0
        self.term = self.barrier = 0  # of the work in hand
        self.exact = False  # a hook or validation must see the weights uncompressed
        self.halt = False  # a shard has asked for a barrier
        self.means: Mapping[str, float] = {}
        self.logged: int | None = None  # set while this trainer writes the log
        self.windows: Sequence[job_pb2.Window] = ()
        membership.on_view = self._on_view

    def connect(self, job: job_pb2.Job) -> Lanes:
        """Raises CallError."""
        lanes = self.lanes = Lanes(job, self._layout, self._peers, self._compression)
        self._on_view(self._membership.view)
        try:
            lanes.open("grpc" if job.grpc_only else self._transport)
        except CallError:
            self.drop()
            raise
        self.generation, self.step = lanes.generation, 0
        self.logged, self.windows = None, ()
        return lanes

    def drop(self) -> None:
        lanes, self.lanes = self.lanes, None
        if lanes:
            lanes.close()

    def exchange(self, request: Exchange, rows: Sequence[Rows] = ()) -> list[Reply]:
        """Raises CallError."""
        if not self.lanes:
            raise CallError("the shards were lost")
        request.term, request.barrier = self.term, self.barrier
        request.logged, request.exact = self.logged, self.exact
        self._stopwatch.computed()
        try:
            replies = self.lanes.exchange(request, rows)
        except BaseException:  # an interrupt too leaves a lane in the middle of a frame
            self.drop()
            raise
        self._stopwatch.exchanged(replies)
        first = replies[0]
        self.step, self.means, self.windows = first.step, first.means, first.windows
        self._on_weights(replies)
        for reply in replies:
            if reply.halt:
                self.halt = True
        return replies

    def look_up(self, rows: Rows) -> None:
        """Fill in a table's rows. Raises CallError."""
        if not self.lanes:
            raise CallError("the shards were lost")
        self._stopwatch.computed()
        try:
            self._stopwatch.exchanged(self.lanes.look_up(rows, exact=self.exact))
        except BaseException:
            self.drop()
            raise

    def _on_view(self, view: View) -> None:
        """Called by the watcher's thread, to end a call to a shard that will never answer."""
        if (lanes := self.lanes) and not view.serves(lanes.generation):
            lanes.close()
