"""The master's calls to all the shards of its term's current generation at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shoal.cluster.peers import Peers
from shoal.files import Location
from shoal.job.record import JobRecord
from shoal.proto import job_pb2
from shoal.proto import pserver_pb2 as pb

_ASK_SECONDS = 10.0
# Loading and saving take as long as the disk needs. The end of a shard's lease cuts them short.
_DISK_SECONDS = 1800.0


class Shards:
    def __init__(self, peers: Peers, record: JobRecord) -> None:
        self._peers, self._record = peers, record
        self.barrier = 0

    def load(self, checkpoint: Location) -> list[pb.LedgerReply]:
        fences = self._fences()
        requests = [
            pb.LoadRequest(fence=fence, checkpoint=str(checkpoint), slot=slot, slots=len(fences))
            for slot, fence in enumerate(fences)
        ]
        return self._call("Load", requests, _DISK_SECONDS)

    def ledgers(self, step: int) -> list[pb.LedgerReply]:
        return self._catch_up("ReadLedger", partial(pb.LedgerRequest, step=step), step)

    def seal(self, step: int, hooks: job_pb2.Hooks) -> list[pb.LedgerReply]:
        self.barrier += 1
        return self._catch_up("Seal", partial(pb.SealRequest, step=step, hooks=hooks), step)

    def snapshot(self, folder: Location, last: Sequence[job_pb2.RowFile]) -> list[pb.LedgerReply]:
        return self._call("Snapshot", self._save_requests(folder, last), _DISK_SECONDS)

    def write(self, folder: Location) -> list[pb.WriteReply]:
        return self._call("Write", self._save_requests(folder, ()), _DISK_SECONDS)

    def _catch_up(
        self, method: str, request: Callable[..., Any], step: int
    ) -> list[pb.LedgerReply]:
        """A shard that lacks a clipped step needs its norm, which those that have the step know."""
        replies = self._call(method, [request(fence=f) for f in self._fences()], _ASK_SECONDS)
        norms = [r.norm for r in replies if r.ledger.steps == step and r.HasField("norm")]
        if norms and any(reply.ledger.steps < step for reply in replies):
            requests = [request(fence=fence, norm=norms[0]) for fence in self._fences()]
            return self._call(method, requests, _ASK_SECONDS)
        return replies

    def _save_requests(
        self, folder: Location, rows: Sequence[job_pb2.RowFile]
    ) -> list[pb.SaveRequest]:
        return [pb.SaveRequest(fence=f, folder=str(folder), rows=rows) for f in self._fences()]

    def _fences(self) -> list[pb.Fence]:
        job = self._record.job
        return [
            pb.Fence(shard=shard.id, generation=job.generation, term=job.term, barrier=self.barrier)
            for shard in job.shards
        ]

    def _call(self, method: str, requests: list[Any], timeout: float) -> list[Any]:
        job = self._record.job
        calls = [
            (shard, self._peers.call(shard, method, request, timeout))
            for shard, request in zip(job.shards, requests, strict=True)
        ]
        return self._peers.gather(
            calls, lambda view: view.has_shards(job) and self._record.leading(view)
        )
