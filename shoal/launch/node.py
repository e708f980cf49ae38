"""A launcher's part in a job: its claim on the folder, the token, the store, and its share of roles."""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from shoal.cluster.head import serve_store
from shoal.cluster.net import addresses
from shoal.cluster.net.access import TOKEN_REMEDY, new_token, shared_token
from shoal.cluster.store.interface import Store, StoreError
from shoal.cluster.view import JOB_KEY, PREDICTED_KEY, SCALE_KEY, STOP_KEY, View
from shoal.errors import FolderTakenError, ShoalError, as_storage_error
from shoal.job.claims import NODES, claim_folder
from shoal.job.folder import new_folder, prepare_folder, prepare_local_side
from shoal.job.stores import note_head, noted_head, noted_store, open_own_store, open_store
from shoal.launch.registration import Registration, marker, two_nodes
from shoal.process.logs import log
from shoal.process.machine import pid_space
from shoal.process.settings import ANYWHERE, Settings
from shoal.proto.job_pb2 import Member, NodeEntry
from shoal.urls import Url

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SIGNAL_SECONDS = 2.0  # how far apart a signal to all nodes may reach them


def settled(settings: Settings) -> Settings:
    """With all that a launcher chooses for itself, but the token. Raises ShoalError."""
    for name in ("listen", "advertise"):
        if (address := getattr(settings, name)) and addresses.split(address)[1]:
            raise ShoalError(
                f"A master and its shards cannot share a port. Give --{name} only a host."
            )
    nodes, rank = settings.nodes or 1, settings.node_rank
    if (nodes > 1 and rank is None) or (rank or 0) >= nodes:
        raise ShoalError(
            f"With --nodes {nodes}, give each node its own --node-rank, from 0 to {nodes - 1}."
        )
    if settings.spans_nodes:
        if not settings.dir:
            raise ShoalError("Give every node the same --dir: a folder that all see, or a bucket.")
        head = None if settings.etcd else settings.head or ANYWHERE
        # Not by what the name resolves to: many hosts give their own name to a loopback address.
        host = addresses.split(head or ANYWHERE)[0]
        listen = addresses.join(host, 0) if host in _LOOPBACK else ANYWHERE
        settings = replace(settings, head=head, listen=settings.listen or listen)
    folder = settings.dir or new_folder()
    digest = hashlib.sha256(os.fsencode(str(folder))).hexdigest()[:8]
    return replace(settings, dir=folder, job=settings.job or f"{folder.name}-{digest}")


class Node:
    """A job on one machine has one too, which keeps the folder to itself."""

    def __init__(self, settings: Settings, entry: NodeEntry) -> None:
        """`entry` says what it runs."""
        self.settings = settled(settings)
        assert self.settings.dir
        self.dir, self._entry = self.settings.dir, entry
        self._is_head = bool(self.settings.head) and not settings.node_rank
        self._unseen = set(range(settings.nodes or 1)) - {settings.node_rank or 0}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._claim(cleanup)
            if self._is_head:
                self._serve(cleanup)
            store = open_store(self.settings)
            watcher = self.watcher = Registration(store, self.settings, self._entry)
            cleanup.callback(self._remove_marker)
            cleanup.callback(watcher.close)
            watcher.start()
            while not self._clear_last_run():
                watcher.pause()
            if self.settings.spans_nodes:
                with as_storage_error("the job's folder"):
                    marker(self.dir, self._entry).write_bytes(b"")
                watcher.join()
            else:
                watcher.register()
            self._gather_until = time.monotonic() + self.settings.lease_ttl
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, interruption: object, *_: object) -> None:
        with self._cleanup as cleanup:
            if self._is_head:
                cleanup.callback(self._outstay_leavers)
                if not interruption:
                    self._outstay_others()

    @property
    def is_last(self) -> bool:
        """Whether no other node is left to take the job further."""
        return not self.settings.spans_nodes or all(node.idle for node in self.watcher.others)

    def share(self, total: int) -> int:
        """How many of the job's processes of one role this node runs."""
        ranks = self.ranks()
        return len(range(ranks.index(self._entry.rank), total, len(ranks)))

    def ranks(self) -> list[int]:
        """Of the nodes that run roles. At first, those that have yet to come count too."""
        nodes = self.watcher.view.nodes
        self._unseen -= nodes.keys()
        if self._unseen and time.monotonic() > self._gather_until:
            if not self.settings.ray:
                log.warning(
                    "goes on without the nodes that have not come yet: %s", sorted(self._unseen)
                )
            self._unseen.clear()
        there = {rank for rank, node in nodes.items() if not node.idle}
        return sorted(there | self._unseen | {self._entry.rank})

    def is_here(self, process: Member | NodeEntry) -> bool:
        """Whether its pid is one of this host's."""
        if self.settings.spans_nodes:
            return process.pid_space == pid_space()
        return process.host == socket.gethostname()  # as in a container that was started again

    def revoke(self, dead: Callable[[int], bool]) -> None:
        """End the leases of this host's processes whose pids are dead."""
        for process, lease in self.watcher.view.leases():
            if dead(process.pid) and self.is_here(process):
                self.watcher.store.revoke(lease)

    def _claim(self, cleanup: ExitStack) -> None:
        settings = self.settings
        prepare_folder(self.dir)
        here = prepare_local_side(self.dir)
        owner = NODES if settings.spans_nodes else secrets.token_hex(4)
        cleanup.enter_context(claim_folder(here, "launcher", owner))
        if settings.token or settings.insecure:
            return
        if not settings.spans_nodes:
            token = cleanup.enter_context(new_token(here))
        elif here == self.dir or (settings.nodes or 1) == 1 or settings.ray:  # Ray hands it on
            token = shared_token(here)
        else:
            raise ShoalError(
                f"Nodes cannot keep a token in a bucket. {TOKEN_REMEDY}; `openssl rand -hex 32` "
                "makes one."
            )
        self.settings = replace(settings, token=token)

    def _serve(self, cleanup: ExitStack) -> None:
        try:
            cleanup.enter_context(claim_folder(self.dir, "head", secrets.token_hex(4)))
        except FolderTakenError:
            raise ShoalError(two_nodes(0, f"the head at {noted_head(self.dir)}")) from None
        store = open_own_store(self.settings)
        cleanup.callback(store.close)
        with suppress(StoreError):  # which then meets every caller too
            store.resume_leases()
            self._forget_moved_job(store, View(store.read()))
        address = cleanup.enter_context(serve_store(store, self.settings))
        note_head(self.dir, address)
        self.settings = replace(self.settings, head=address)

    def _clear_last_run(self) -> bool:
        """Spare the job the wait for its killed processes' leases, and forget its requests."""
        watcher, settings = self.watcher, self.settings
        try:
            watcher.look()
            self.revoke(_is_dead)
            view = watcher.refresh()
            ours = view.job.dir == str(self.dir)
            if view.over or not (settings.spans_nodes and view.nodes):
                _remove(watcher.store, view, PREDICTED_KEY, *[SCALE_KEY, STOP_KEY] * ours)
            if not (settings.etcd or settings.head):
                self._forget_moved_job(watcher.store, view)
        except StoreError:
            return False
        return True

    def _forget_moved_job(self, store: Store, view: View) -> None:
        """The folder has moved with the store in it, or a bucket has changed without its store."""
        changed = isinstance(self.dir, Url) and noted_store(self.dir).get("id") != view.job.id
        if view.job.dir and (changed or view.job.dir != str(self.dir)):
            _remove(store, view, SCALE_KEY, STOP_KEY, JOB_KEY)

    def _outstay_others(self) -> None:
        """They need the store to the end, and so does `shoal stop`."""
        watcher = self.watcher
        if not (watcher.view.over or self.is_last):
            log.warning("this node serves the store until the others have ended")
        while watcher.others or len(self.ranks()) > 1 or (watcher.view.stop and watcher.view.over):
            watcher.pause()

    def _outstay_leavers(self) -> None:
        """Nodes that are told to leave together need the store for the last checkpoint."""
        watcher = self.watcher
        watcher.wait_for(lambda: self.is_last, _SIGNAL_SECONDS)
        watcher.wait_for(
            lambda: not any(node.idle for node in watcher.others), self.settings.grace_period
        )

    def _remove_marker(self) -> None:
        with suppress(OSError):
            marker(self.dir, self._entry).unlink(missing_ok=True)


def _remove(store: Store, view: View, *keys: str) -> None:
    for key in filter(view.revision, keys):
        store.write(key, None)


def _is_dead(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
