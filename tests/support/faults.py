"""Faults at exact points in the product. Most are installed in a new process before it starts."""

import errno
import itertools
import os
import signal
import threading
import time
from contextlib import contextmanager

from tests.support.waiting import wait_until


def _before(owner, name, action):
    original = getattr(owner, name)

    def wrapper(*args, **keywords):
        action(*args)
        return original(*args, **keywords)

    setattr(owner, name, wrapper)


@contextmanager
def away(*folders):
    """As when a mount drops out. It is for the test's own process."""
    for folder in folders:
        folder.rename(f"{folder}.away")
    try:
        yield
    finally:
        for folder in folders:
            os.rename(f"{folder}.away", folder)


def die_between_shards(pushes):
    """The trainer's nth push reaches its first shard and no other."""
    from shoal.trainer.client.shard_link import ShardLink

    seen = []

    def die(shards, request, rows=(), lent=None):
        seen.extend([None] * bool(request.push))
        if len(seen) == pushes:
            request.term, request.barrier = shards._term, shards._barrier
            shards._send(0, request, [shards._routing.split(each)[0] for each in rows], lent)
            shards._receive(0)
            os.kill(os.getpid(), signal.SIGKILL)

    _before(ShardLink, "exchange", die)


def die_after_peer_saved():
    from pathlib import Path

    from shoal.pserver.shard import Shard

    def die(shard, request):
        wait_until(lambda: len(list(Path(request.folder).glob("part-*"))) == 1, "the peer's part")
        os.kill(os.getpid(), signal.SIGKILL)

    _before(Shard, "write", die)


def pause_in_update(updates):
    """The shard stops with a push in hand, just before it writes into the trainer's memory."""
    from shoal.pserver.dense.blocks import Blocks

    seen = []

    def pause(*_):
        seen.append(None)
        if len(seen) == updates:
            os.kill(os.getpid(), signal.SIGSTOP)

    _before(Blocks, "update", pause)


def offer_port(port):
    """Trainers look for the shard's TCP lane there, as behind a NAT."""
    from shoal.pserver.lanes.tcp import TcpServer

    TcpServer.port = property(lambda server: port, lambda server, own: None)


def full_disk_while(marker):
    from shoal.checkpoint import parts, weights

    def fail(file, *_):
        if marker.exists():
            file.write(b"the start of a file")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _before(parts, "write_tensors", fail)
    _before(weights, "write_tensors", fail)


def limit_memory(room):
    """The shard's --max-memory is this much above what it has once it is running."""
    from shoal.process import memory

    memory.default_limit = lambda: memory.resident() + room


def slow_updates(seconds):
    from shoal.pserver.dense.blocks import Blocks

    _before(Blocks, "update", lambda *_: time.sleep(seconds))


def sigterm_in_grpc(calls):
    """It comes when gRPC has counted a call, but has yet to start the thread that ends it."""
    from grpc import _channel

    original, count = _channel._run_channel_spin_thread, itertools.count(1)

    def interrupted(state):
        if threading.current_thread() is threading.main_thread() and next(count) == calls:
            print("SIGTERM in gRPC", flush=True)
            signal.raise_signal(signal.SIGTERM)
        original(state)

    _channel._run_channel_spin_thread = interrupted
