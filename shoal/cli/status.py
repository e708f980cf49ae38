"""The commands that look at a job, or at one of its processes."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import grpc

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import read_manifest
from shoal.cli.control import watching
from shoal.cli.status_text import as_text
from shoal.cluster.net import addresses, rpc
from shoal.cluster.net.access import Access
from shoal.cluster.peers import Peers
from shoal.cluster.view import ENDS, View
from shoal.cluster.watcher import Watcher
from shoal.errors import ShoalError
from shoal.job.status import ASK_SECONDS, goes_on
from shoal.job.status import status as status_of
from shoal.process import logs
from shoal.process.exits import FAILED, FINISHED
from shoal.process.settings import Settings
from shoal.proto.pserver_pb2 import Fence

_WATCH_SECONDS = 1.0
_HEALTH_SECONDS = 3.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(settings: Settings) -> int:
    """Show a job's state, its progress, its processes and where its time goes."""
    access = Access(settings)
    with watching(settings) as watcher, closing(Peers(watcher, access)) as peers:
        for report in _reports(watcher, peers, settings.watch):
            if settings.json:
                print(json.dumps(report, indent=None if settings.watch else 2), flush=True)
            elif settings.watch and sys.stdout.isatty():
                print(_CLEAR_SCREEN + as_text(report), flush=True)
            else:
                print(as_text(report) + "\n" * settings.watch, flush=True)
    return FINISHED


def health(settings: Settings) -> int:
    """Ask the master or shard at --listen on this host whether it serves. For health checks."""
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    host, port = addresses.split(settings.listen)
    if not port:
        raise ShoalError("Say where the process serves: --listen HOST:PORT.")
    address = addresses.join("localhost" if addresses.is_wildcard(host) else host, port)
    with Access(settings).channel(address) as channel:
        try:
            request = health_pb2.HealthCheckRequest()
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=_HEALTH_SECONDS)
        except grpc.RpcError as error:
            logs.show(f"{address} does not serve: {rpc.explain(error)}")
            return FAILED
    return FINISHED if reply.status == health_pb2.HealthCheckResponse.SERVING else FAILED


def _reports(watcher: Watcher, peers: Peers, watch: bool) -> Iterator[dict[str, Any]]:
    if watch:
        watcher.start()
    while True:
        view = watcher.view
        yield status_of(view, peers) | {"tables": _table_sizes(view, peers)}
        if not watch or not goes_on(view):
            return
        watcher.wait_for(lambda: not goes_on(watcher.view), _WATCH_SECONDS)


def _table_sizes(view: View, peers: Peers) -> list[dict[str, Any]]:
    """The rows and bytes on each shard: from the shards or, failing that, from the last checkpoint."""
    job, sizes = view.job, None
    if job.state not in ENDS and view.serves(job.generation):
        calls = []
        for shard in job.shards:
            fence = Fence(shard=shard.id, generation=job.generation)
            calls.append((shard, peers.call(shard, "Measure", fence, ASK_SECONDS)))
        with suppress(rpc.CallError):
            sizes = [reply.tables for reply in peers.gather(calls)]
    if sizes is None and job.checkpoint:
        with suppress(ShoalError, OSError):  # this host may not see the job's folder
            manifest = read_manifest(folders.latest(job))
            sizes = [part.tables for part in manifest.parts]
    return [
        {"table": size.name, "shard": slot + 1, "rows": size.rows, "bytes": size.bytes}
        | {
            "admitted": size.rows + size.evicted,
            "evicted": size.evicted,
            "held_back": size.held_back,
        }
        for slot, held in enumerate(sizes or ())
        for size in held
    ]
