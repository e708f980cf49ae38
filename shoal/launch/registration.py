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
from shoal.process.logs import Notice
from shoal.process.machine import machine_id
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Member, NodeEntry

_EXPIRY_SECONDS = 2.0  # how late a store may end a lease
_RETRY_SECONDS = 1.0


class Registration(Leaseholder):
    def __init__(self, store: Store, settings: Settings, entry: NodeEntry) -> None:
        """`entry` says what the node runs, and the rest is filled in."""
        super().__init__(store, settings.lease_ttl)
        self._settings, self.entry = settings, entry
        entry.id, entry.rank = secrets.token_hex(8), settings.node_rank or 0
        entry.host, entry.machine, entry.pid = socket.gethostname(), machine_id(), os.getpid()
        entry.dir, entry.pservers = str(settings.dir), settings.shards
        if settings.spans_nodes:
            entry.release, entry.tls = _release(), bool(settings.tls_cert)
            entry.proof = proof_for(settings.token, Member(id=entry.id))

    def look(self) -> View:
        """Wait until the store answers. Raises ShoalError if it refuses this node."""
        while True:
            try:
                return self.refresh()
            except CredentialsError as error:
                raise ShoalError(f"{error}.") from None
            except StoreError:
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
            # The head comes first, so that it is the one that the others must agree with.
            elif not registering and (0 in view.nodes or not self._follows_head):
                self.register()
                registering = True
            self.pause()

    def retire(self) -> None:
        """Tell the others to take over this node's shards and master."""
        with self.changing():
            self.entry.idle, self._published = True, False

    @property
    def others(self) -> list[NodeEntry]:
        return [node for node in self.view.nodes.values() if not self._is_ours(node)]

    @property
    def _follows_head(self) -> bool:
        return bool(self._settings.head and self.entry.rank)

    def _is_ours(self, node: NodeEntry | None) -> bool:
        return node is not None and node.id == self.entry.id

    def _publish(self) -> None:
        key, value, view = f"{NODE_PREFIX}{self.entry.rank}", encode(self.entry), self.refresh()
        held = view.revision(key) if self._is_ours(view.nodes.get(self.entry.rank)) else 0
        if self.store.write(key, value, lease=self.lease, expect={key: held}):
            with self.changed:
                self._published = value == encode(self.entry)
        else:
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
