"""How full a job's tables and shards are."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import read_manifest
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import ENDS, View
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.job.status import ASK_SECONDS
from shoal.proto.job_pb2 import Manifest, TableSize
from shoal.proto.pserver_pb2 import Fence, MeasureReply


def sizes(view: View, peers: Peers) -> dict[str, list[dict[str, Any]]]:
    """From the shards or, failing that, what the last checkpoint has of them."""
    job, manifest, replies = view.job, Manifest(), _measure(view, peers)
    if job.checkpoint:
        with suppress(ShoalError, OSError):  # this host may not see the job's folder
            manifest = _manifest(job.id, folders.latest(job))
    held = [reply.tables for reply in replies] or [part.tables for part in manifest.parts]
    bounds = {table.name: table.max_rows for table in manifest.spec.tables}
    return {
        "tables": [
            _table(size, slot + 1, bounds.get(size.name))
            for slot, tables in enumerate(held)
            for size in tables
        ],
        "shards": [
            {"shard": slot + 1, "memory": reply.memory, "max_memory": reply.max_memory}
            for slot, reply in enumerate(replies)
        ],
    }


def _measure(view: View, peers: Peers) -> list[MeasureReply]:
    job, calls = view.job, []
    if job.state not in ENDS and view.serves(job.generation):
        for shard in job.shards:
            fence = Fence(shard=shard.id, generation=job.generation)
            calls.append((shard, peers.call(shard, "Measure", fence, ASK_SECONDS)))
    with suppress(CallError):
        return peers.gather(calls)
    return []


@lru_cache(maxsize=1)
def _manifest(job_id: str, checkpoint: Location) -> Manifest:
    """By the job too, since a new one in the same folder has checkpoints of the same names."""
    return read_manifest(checkpoint)


def _table(size: TableSize, shard: int, max_rows: int | None) -> dict[str, Any]:
    return {
        "table": size.name,
        "shard": shard,
        "rows": size.rows,
        "bytes": size.bytes,
        "admitted": size.rows + size.evicted,
        "evicted": size.evicted,
        "held_back": size.held_back,
        "max_rows": max_rows or None,
    }
