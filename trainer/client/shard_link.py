"""A trainer's lanes to the shards of one generation, and the memory that they fill."""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import partial
from operator import attrgetter

import grpc

from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers, whereabouts
from shoal.cluster.view import View
from shoal.errors import ShoalError
from shoal.lane import shared_memory
from shoal.lane.headers import MALFORMED, Exchange, Reply, norm_of
from shoal.lane.payload import EXACT, Lent, Spans, row_headers, unpack_rows, value_views
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Call, Grant
from shoal.tensors.blocks import Layout, lazy_memory
from shoal.tensors.rows import Rows
from shoal.trainer.client.dialer import Dialer
from shoal.trainer.client.events import Connected, Update
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.client.lanes import FASTEST_FIRST, Lane, TcpLane, UnixLane
from shoal.trainer.client.routing import Routing
from shoal.trainer.client.stopwatch import Stopwatch

_MOST_THREADS = 64
_LEAST_THREADED_BYTES = 1 << 20  # of the model. Less fits in the sockets' buffers


class ShardLink:
    """A call that fails raises CallError, and gives up all lanes until the next `connect`.

    Their memory goes with them: a shard that was only paused may still read or write there.
    """

    def __init__(
        self,
        handle: JobHandle,
        peers: Peers,
        spec: job_pb2.Spec,
        compression: str,
        stopwatch: Stopwatch,
    ) -> None:
        self._membership, self._peers, self._layout = handle.membership, peers, Layout(spec.tensors)
        self._dialer, self._stopwatch = Dialer(peers, handle.settings, spec, compression), stopwatch
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "shoal-lane")
        self._at_once = False  # each lane is used on a thread of its own
        self.lane = ""  # the slowest kind that it has
        self._lanes: list[Lane] = []
        self._shared: int | None = None  # the descriptor of their memory
        self._forked = False
        self._replies: list[Reply] = []  # since the last update was taken
        self._term = self._barrier = 0  # of the work in hand
        self.exact = False  # that work is a call, which must see the weights uncompressed
        self.connected = False
        self.generation = self.step = 0
        self.halt = False  # a shard has asked for a barrier
        self.logged: int | None = None  # set while this trainer writes the log
        self._membership.on_view = self._close_if_replaced

    def connect(self, job: job_pb2.Job) -> Connected:
        self.generation, self.step, self.logged, self._replies = job.generation, 0, None, []
        self._shards, size = list(job.shards), self._layout.size
        pieces = self._layout.pieces(len(self._shards))
        self._routing = Routing(pieces)
        shared = shared_memory.create(2 * size) if self._dialer.may_share(job) else None
        self._shared = shared
        try:
            memory = (
                lazy_memory(2 * size) if shared is None else shared_memory.view(shared, 2 * size)
            )
            for shard, held in zip(self._shards, pieces, strict=True):
                weights, gradients = (Spans(memory[at:], self._layout, held) for at in (0, size))
                self._dialer.open(job, shard, shared, (weights, gradients), self._add)
        except CallError:
            self.drop()
            raise
        self._memory, self.connected = memory, True
        kinds = {lane.name for lane in self._lanes}
        self.lane = max(kinds, key=FASTEST_FIRST.index)
        self._at_once = TcpLane.name in kinds and len(pieces) > 1 and size >= _LEAST_THREADED_BYTES
        return Connected(self.generation, memory, lends=UnixLane.name not in kinds)

    def drop(self) -> None:
        lanes, self._lanes, self.connected = self._lanes, [], False
        self._memory, shared, self._shared = memoryview(b""), self._shared, None
        if shared is not None:
            os.close(shared)
        for lane in lanes:
            lane.close()

    def close(self) -> None:
        self.drop()
        self._threads.shutdown(wait=False)

    def disown(self) -> list[Lane]:
        """In a forked child, which must neither use the lanes nor close them."""
        if self.connected and self._shared is not None:
            shared_memory.make_private(self._memory, self._shared)
        lanes, self._lanes, self.connected, self._forked = self._lanes, [], False, True
        return lanes

    def check_not_forked(self) -> None:
        if self._forked:
            raise ShoalError(
                "A forked process cannot look up a table's rows or train in its parent's job. Do "
                "that in the parent, and pass the result to the child."
            )

    def work_on(self, work: Grant | Call) -> None:
        self._term, self._barrier, self.exact = work.term, work.barrier, isinstance(work, Call)

    def exchange(
        self, request: Exchange, rows: Sequence[Rows] = (), lent: Lent | None = None
    ) -> list[Reply]:
        """Send a request to every shard, and wait until the weights of all have arrived."""
        request.term, request.barrier = self._term, self._barrier
        request.logged, request.exact = self.logged, self.exact
        self._begin_call()
        try:
            slots = range(len(self._lanes))
            own = self._by_slot(rows) if rows else [()] * len(slots)
            if self._at_once:
                replies = [*self._threads.map(partial(self._call, request, lent), slots, own)]
            else:
                for slot in slots:
                    self._send(slot, request, own[slot], lent)
                replies = [*map(self._receive, slots)]
        except BaseException:  # an interrupt too leaves a lane in the middle of a frame
            self.drop()
            raise
        self._stopwatch.exchanged(replies)
        self._first, self.step = replies[0], replies[0].step
        self._replies += replies
        for reply in replies:
            self.halt |= reply.halt
        return replies

    def exchange_step(self, request: Exchange, rows: Sequence[Rows], lent: Lent | None) -> int:
        """In sync mode: go on until the weights from every shard are of one step, and return it."""
        replies = self.exchange(request, rows, lent)
        while True:
            # A step is applied only once it is complete everywhere. Any trainer may say that it is.
            furthest = max(replies, key=attrgetter("step"))
            step, norm = furthest.step, furthest.norm
            if all(reply.step == step for reply in replies):
                if not all(reply.complete for reply in replies):
                    return step
                step, norm = step + 1, norm_of(reply.norm_terms for reply in replies)
            replies = self.exchange(Exchange(step=step, norm=norm))

    def take_update(self) -> Update:
        """What the exchanges since the last one have brought."""
        changed, self._replies = [reply.changed for reply in self._replies], []
        return Update(self.step, changed, self._first.means, self._first.windows)

    def look_up(self, wanted: Sequence[Rows]) -> None:
        """Fill in the values, with one request to each shard that holds any of the ids."""
        self._begin_call()
        shares = defaultdict(list)
        for rows in wanted:
            for slot, share in self._routing.split(rows).items():
                if share.ids.size:
                    shares[slot].append(share)
        try:
            for slot, own in shares.items():
                ids_only = [Rows(True, rows.number, rows.ids, rows.values[:, :0]) for rows in own]
                self._send(slot, Exchange(exact=self.exact), ids_only, None)
            replies = [self._receive(slot, own) for slot, own in shares.items()]
        except BaseException:
            self.drop()
            raise
        self._stopwatch.exchanged(replies)

    def _add(self, lane: Lane) -> None:
        """Wait for the shard to accept it."""
        self._lanes.append(lane)
        self._close_if_replaced(self._membership.view)
        try:
            self._receive(len(self._lanes) - 1)
        except CallError:
            self._lanes.pop().close()
            raise

    def _close_if_replaced(self, view: View) -> None:
        """The watcher's thread calls this too, to end a call to a shard that will never answer."""
        lanes = self._lanes  # first, or the next generation's could be closed for this one's end
        if not view.serves(self.generation):
            for lane in lanes:
                lane.close()

    def _begin_call(self) -> None:
        if not self.connected:
            self.check_not_forked()
            raise CallError("the shards, which were lost")
        self._stopwatch.computed()

    def _by_slot(self, rows: Sequence[Rows]) -> Sequence[Sequence[Rows]]:
        shares = [*map(self._routing.split, rows)]
        return [[each[slot] for each in shares if slot in each] for slot in range(len(self._lanes))]

    def _call(self, request: Exchange, lent: Lent | None, slot: int, rows: Sequence[Rows]) -> Reply:
        self._send(slot, copy(request), rows, lent)
        return self._receive(slot)

    def _send(self, slot: int, request: Exchange, rows: Sequence[Rows], lent: Lent | None) -> None:
        request.rows = row_headers(rows) if rows else ()
        try:
            self._lanes[slot].send(request, rows, lent)
        except OSError as error:
            raise CallError(f"a shard that does not answer ({error})") from None

    def _receive(self, slot: int, looked_up: Sequence[Rows] = ()) -> Reply:
        lane = self._lanes[slot]
        codec = EXACT if self.exact else lane.codec
        try:
            reply = lane.receive(codec)
            if not reply.refusal:
                if looked_up:
                    codec.unpack(lane.fill, value_views(rows.values for rows in looked_up))
                elif reply.rows:
                    self._take_rows(slot, reply, unpack_rows(reply.rows, lane.fill, codec))
                return reply
            trouble = f"refuses ({reply.refusal})"
        except grpc.RpcError as error:
            trouble = f"does not answer ({self._peers.access.explain(self._shards[slot], error)})"
        except MALFORMED:
            trouble = "answers in another form (every role needs the same release of Shoal)"
        except (OSError, EOFError, ValueError) as error:  # ValueError: the channel was closed
            trouble = f"does not answer ({error})"
        raise CallError(f"{whereabouts(self._shards[slot])}: the shard {trouble}")

    def _take_rows(self, slot: int, reply: Reply, sent: Sequence[Rows]) -> None:
        changed = bytearray(reply.changed)
        for rows in sent:
            self._routing.write(slot, rows, self._memory)
            changed[rows.number] = 1
        reply.changed = bytes(changed)
