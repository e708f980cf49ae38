"""The rows and bytes of each table on each shard, for `shoal status`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import read_manifest
from shoal.cluster import rpc
from shoal.cluster.view import ENDS, View
from shoal.errors import ShoalError
from shoal.proto import job_pb2, pserver_pb2, pserver_pb2_grpc

_ASK_SECONDS = 1.0


def table_sizes(view: View) -> list[dict[str, Any]]:
    """From the shards or, failing that, from the last checkpoint."""
    job, sizes = view.job, None
    if job.state not in ENDS and view.serves(job.generation):
        with suppress(grpc.RpcError):
            sizes = [_ask(shard, job.generation) for shard in job.shards]
    if sizes is None and job.checkpoint:
        with suppress(ShoalError, OSError):  # this host may not see the job's folder
            manifest = read_manifest(folders.folder(Path(job.dir), job.checkpoint))
            sizes = [part.tables for part in manifest.parts]
    return [
        {"table": size.name, "shard": slot + 1, "rows": size.rows, "bytes": size.bytes}
        for slot, held in enumerate(sizes or ())
        for size in held
    ]


def _ask(shard: job_pb2.Member, generation: int) -> Sequence[job_pb2.TableSize]:
    with rpc.open_channel(shard.address) as channel:
        fence = pserver_pb2.Fence(shard=shard.id, generation=generation)
        return pserver_pb2_grpc.ShardStub(channel).Measure(fence, timeout=_ASK_SECONDS).tables
