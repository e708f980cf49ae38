"""A process's leased entry in the store."""

import os
import secrets
import socket

from shoal.cluster.leaseholder import Leaseholder
from shoal.cluster.store.interface import Store
from shoal.cluster.store.messages import encode
from shoal.cluster.view import MEMBER_PREFIX, View
from shoal.process.machine import pid_space
from shoal.proto.job_pb2 import Member


class Membership(Leaseholder):
    """Its id outlasts a lease, so a shard that was only cut off, and not replaced, keeps its work."""

    def __init__(self, store: Store, role: str, ttl: float, address: str = "") -> None:
        super().__init__(store, ttl)
        self.id = f"{role}-{secrets.token_hex(4)}"
        # What others see of this process. It may be added to until `start`.
        self.member = Member(role=role, id=self.id, address=address, pid=os.getpid())
        self.member.host, self.member.pid_space = socket.gethostname(), pid_space()

    def start(self) -> None:
        super().start()
        self.register()

    def refresh(self) -> View:
        view = super().refresh()
        job, member = view.job, self.member
        member.generation = max(member.generation, job.generation)
        member.stage = max(member.stage, job.stage if job.checkpoint else 0)
        return view

    @property
    def registered(self) -> bool:
        return self.id in self.view.members

    @property
    def leaving(self) -> bool:
        return self.member.leaving

    @property
    def forked(self) -> bool:
        """Whether this process is a child of the member, and so must leave its entry alone."""
        return os.getpid() != self.member.pid

    def announce_leaving(self) -> None:
        with self.changing():
            self.member.leaving, self._published = True, False

    def announce_fits(self, count: int) -> None:
        with self.changing():
            self.member.fits, self._published = count, False

    def _publish(self) -> None:
        value = encode(self.member)
        written = self.store.write(MEMBER_PREFIX + self.id, value, lease=self.lease)
        with self.changed:
            self._published = bool(written) and value == encode(self.member)
            self.member.since = self.member.since or written or 0
