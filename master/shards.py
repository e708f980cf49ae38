"""The master's calls to all the shards of one generation at once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.cluster.peers import Peers, whereabouts
from shoal.cluster.rpc import CallError
from shoal.cluster.view import View
from shoal.proto import job_pb2
from shoal.proto import pserver_pb2 as pb

_ASK_SECONDS = 10.0
# Loading and saving take as long as the disk needs. The end of a shard's lease cuts them short.
_DISK_SECONDS = 1800.0


class Shards:
    def __init__(self, peers: Peers, job: job_pb2.Job, leading: Callable[[View], bool]) -> None:
        self._peers, self._job, self._leading = peers, job, leading
        self._fences = [
            pb.Fence(shard=shard.id, generation=job.generation, term=job.term)
            for shard in job.shards
        ]

    def load(self, checkpoint: Path) -> list[pb.LedgerReply]:
        slots = len(self._fences)
        requests = [
            pb.LoadRequest(fence=fence, checkpoint=str(checkpoint), slot=slot, slots=slots)
            for slot, fence in enumerate(self._fences)
        ]
        return self._call("Load", requests, _DISK_SECONDS)

    def ledgers(self, step: int) -> list[pb.LedgerReply]:
        requests = [pb.LedgerRequest(fence=fence, step=step) for fence in self._fences]
        return self._call("ReadLedger", requests, _ASK_SECONDS)

    def save(self, folder: Path) -> list[pb.SaveReply]:
        return self._call("Save", self._save_requests(folder), _DISK_SECONDS)

    def flush(self, folder: Path) -> None:
        self._call("Flush", self._save_requests(folder), _DISK_SECONDS)

    def _save_requests(self, folder: Path) -> list[pb.SaveRequest]:
        return [pb.SaveRequest(fence=fence, folder=str(folder)) for fence in self._fences]

    def _call(self, method: str, requests: list[Any], timeout: float) -> list[Any]:
        calls = [
            getattr(self._peers.shard(shard), method).future(request, timeout=timeout)
            for shard, request in zip(self._job.shards, requests, strict=True)
        ]
        try:
            return self._peers.gather(
                calls, lambda view: view.has_shards(self._job) and self._leading(view)
            )
        except CallError as error:
            pairs = zip(self._job.shards, calls, strict=True)
            failed = (shard for shard, call in pairs if call.cancelled() or call.exception())
            who = whereabouts(next(failed, self._job.shards[0]))
            raise CallError(f"{who} failed to {method}: {error}", error.code) from None
