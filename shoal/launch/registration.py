"""A node's leased entry in the store, and what it must agree on with the other nodes."""

import hashlib
import logging
import os
import secrets
import socket
import time
from itertools import takewhile
from pathlib import Path

from shoal.cluster.leaseholder import Leaseholder
from shoal.cluster.net.access import proof_for
from shoal.cluster.store.interface import CredentialsError, Store, StoreError
from shoal.cluster.store.messages import encode
from shoal.cluster.view import NODE_PREFIX, View
from shoal.errors import ShoalError, as_storage_error
from shoal.files import Location
from shoal.job.folder import LOCKS
from shoal.job.stores import is_exact
from shoal.process.logs import Notice
from shoal.process.machine import pid_space
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Member, NodeEntry

_EXPIRY_SECONDS = 2.0  # how late a store may end a lease
_RETRY_SECONDS = 1.0


class Registration(Leaseholder):
    def __init__(self, store: Store, settings: Settings, entry: NodeEntry) -> None:
        """`entry` says what the node runs, and the rest is filled in."""
        super().__init__(store, settings.lease_ttl)
        self._settings, self.entry = settings, entry
        self._outage: tuple[float, StoreError] | None = None  # since when, and its last sign
        self._displaced = Notice(logging.WARNING, after=settings.lease_ttl + _EXPIRY_SECONDS)
        entry.id, entry.rank = secrets.token_hex(8), settings.node_rank or 0
        entry.host, entry.pid_space, entry.pid = socket.gethostname(), pid_space(), os.getpid()
        entry.dir, entry.pservers = str(settings.dir), settings.shards
        if settings.spans_nodes:
            entry.release, entry.tls = _release(), bool(settings.tls_cert)
            entry.proof = proof_for(settings.token, Member(id=entry.id))

    def refresh(self) -> View:
        try:
            view, self._outage = super().refresh(), None
        except StoreError as error:
            self._outage = self._outage[0] if self._outage else time.monotonic(), error
            raise
        return view

    def head_is_gone(self) -> str:
        """Why to wait no longer, if so. Under Slurm nobody would start another head, or end this node."""
        settings, outage = self._settings, self._outage
        if not outage or not settings.head or is_exact(settings.head):
            return ""
        if time.monotonic() < outage[0] + settings.storage_timeout:
            return ""
        return f"The --storage-timeout of {settings.storage_timeout:g} s is over: {outage[1]}."

    def look(self) -> View:
        """Wait until the store answers. Raises ShoalError if it refuses this node."""
        while True:
            try:
                return self.refresh()
            except CredentialsError as error:
                raise ShoalError(f"{error}.") from None
            except StoreError:
                if why := self.head_is_gone():
                    raise ShoalError(why) from None
                self.pause()

    def join(self) -> None:
        """Return once this node is registered beside the others. Raises ShoalError if it cannot be.

        What it differs from may be the entry of a dead node, so it first lets that lease run out.
        """
        notice, registering = Notice(logging.WARNING, after=_EXPIRY_SECONDS), False
        last, deadline = "", 0.0
        while True:
            view, now = self.look(), time.monotonic()
            if (objection := self._objection(view)) != last:
                last, deadline = objection, now + self.ttl + _EXPIRY_SECONDS
            notice.show(
                objection and f"waits up to {self.ttl:g} s in case this passes: {objection}"
            )
            if objection:
                if now > deadline:
                    raise ShoalError(objection)
            elif self._is_ours(view.nodes.get(self.entry.rank)):
                return
            elif not registering and not self._awaits_head(view):
                self.register()
                registering = True
            self.pause()

    def announce(self, *, trains: bool, idle: bool = False) -> None:
        """The others take over the shards and the master of a node that is `idle`."""
        with self.changed:
            if (trains, idle) != (self.entry.trains, self.entry.idle):
                self.entry.trains, self.entry.idle, self._published = trains, idle, False
                self.changed.notify_all()

    @property
    def others(self) -> list[NodeEntry]:
        return [node for node in self.view.nodes.values() if not self._is_ours(node)]

    def _awaits_head(self, view: View) -> bool:
        """It comes first, so that the others must agree with it. One that is leaving does not count,
        or this node would start the job again behind its back.
        """
        settings, head = self._settings, view.nodes.get(0)
        leaving = head and head.idle and view.over and not settings.ray
        return bool(settings.head and self.entry.rank and (not head or leaving))

    def _is_ours(self, node: NodeEntry | None) -> bool:
        return node is not None and node.id == self.entry.id

    def _publish(self) -> None:
        key, value, view = f"{NODE_PREFIX}{self.entry.rank}", encode(self.entry), self.refresh()
        held = view.revision(key) if self._is_ours(view.nodes.get(self.entry.rank)) else 0
        if self.store.write(key, value, lease=self.lease, expect={key: held}):
            with self.changed:
                self._published = value == encode(self.entry)
            self._displaced.show("")
        else:
            self._displaced.show(
                f"another node has taken rank {self.entry.rank}; end one of the two"
            )
            self.pause(_RETRY_SECONDS)

    def _objection(self, view: View) -> str:
        """Why this node cannot be one of the job's. The oldest of those is taken to be right."""
        ours, holder = self.entry, view.nodes.get(self.entry.rank)
        if holder and not self._is_ours(holder):
            return two_nodes(ours.rank, f"pid {holder.pid} on {holder.host!r}")
        if not (first := next(takewhile(lambda n: n.id != ours.id, view.nodes.values()), None)):
            return ""
        theirs = f"node {first.rank} on {first.host!r}"
        if first.release != ours.release:
            return (
                f"This node has another release of Shoal ({ours.release}) than {theirs} "
                f"({first.release}). Install the same one on every node."
            )
        if first.dir != ours.dir or not self._sees_marker(first):
            return (
                f"This node's {ours.dir!r} is not the job's folder, which {theirs} has at "
                f"{first.dir!r}. Mount that at the same path on every node, or use a bucket."
            )
        if first.proof != proof_for(self._settings.token, Member(id=first.id)):
            return (
                f"This node has another token than {theirs}. Give every node the same SHOAL_TOKEN "
                "or --token-file."
            )
        if first.tls != ours.tls:
            return f"Only one of this node and {theirs} has --tls-*. Give it to all, or to none."
        if first.pservers != ours.pservers:
            return (
                f"This node has --pservers {ours.pservers}, and {theirs} has {first.pservers}. It "
                "counts the shards of the whole job, so give every node the same."
            )
        return ""

    def _sees_marker(self, node: NodeEntry) -> bool:
        assert self._settings.dir
        with as_storage_error("the job's folder"):
            return marker(self._settings.dir, node).exists()


def marker(job_dir: Location, node: NodeEntry) -> Location:
    """A file that a node keeps there. A folder that lacks it only has the name of the job's."""
    return job_dir / LOCKS / f"node.{node.id}"


def two_nodes(rank: int, other: str) -> str:
    return (
        f"Two nodes have rank {rank}: this one, and {other}. Give each its own --node-rank, or end "
        "the other."
    )


def _release() -> str:
    """A digest of Shoal's source, since installs from git have one version number."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*root.glob("*.py"), *root.glob("*/**/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
