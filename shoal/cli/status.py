"""The commands that look at a job, or at one of its processes."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import grpc

from shoal.cli.control import watching
from shoal.cli.status_text import as_text
from shoal.cluster.net import addresses, rpc
from shoal.cluster.net.access import Access
from shoal.cluster.peers import Peers
from shoal.cluster.watcher import Watcher
from shoal.errors import ShoalError
from shoal.job.status import goes_on
from shoal.job.status import status as status_of
from shoal.monitoring.sizes import sizes
from shoal.process import logs
from shoal.process.exits import FAILED, FINISHED
from shoal.process.settings import Settings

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

    host, port = addresses.split(settings.listening)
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
        yield status_of(view, peers) | sizes(view, peers)
        if not watch or not goes_on(view):
            return
        watcher.wait_for(lambda: not goes_on(watcher.view), _WATCH_SECONDS)
