"""The rows and bytes of each table on each shard, for `shoal status`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import read_manifest
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import ENDS, View
from shoal.errors import ShoalError
from shoal.job.status import ASK_SECONDS
from shoal.proto.pserver_pb2 import Fence


def table_sizes(view: View, peers: Peers) -> list[dict[str, Any]]:
    """From the shards or, failing that, from the last checkpoint."""
    job, sizes = view.job, None
    if job.state not in ENDS and view.serves(job.generation):
        fences = [(shard, Fence(shard=shard.id, generation=job.generation)) for shard in job.shards]
        calls = [
            (shard, peers.call(shard, "Measure", fence, ASK_SECONDS)) for shard, fence in fences
        ]
        with suppress(CallError):
            sizes = [reply.tables for reply in peers.gather(calls)]
    if sizes is None and job.checkpoint:
        with suppress(ShoalError, OSError):  # this host may not see the job's folder
            manifest = read_manifest(folders.folder(Path(job.dir), job.checkpoint))
            sizes = [part.tables for part in manifest.parts]
    return [
        {"table": size.name, "shard": slot + 1, "rows": size.rows, "bytes": size.bytes}
        for slot, held in enumerate(sizes or ())
        for size in held
    ]
