"""A process's leased entry in the store."""

import logging
import os
import secrets
import socket
import threading
from contextlib import suppress

from shoal.cluster.store.interface import Store, StoreError
from shoal.cluster.store.messages import encode
from shoal.cluster.view import MEMBER_PREFIX, View
from shoal.cluster.watcher import RETRY_SECONDS, Notice, Watcher
from shoal.process.logs import log
from shoal.proto.job_pb2 import Member


class Membership(Watcher):
    """Registers the process, and does so again whenever its lease has ended.

    The id stays the same, so a shard that was only cut off, and not yet replaced, keeps its work.
    """

    def __init__(self, store: Store, role: str, ttl: float, address: str = "") -> None:
        super().__init__(store)
        self.id = f"{role}-{secrets.token_hex(4)}"
        self.lease = 0
        self.ttl = ttl
        # What others see of this process. It may be added to until `start`.
        self.member = Member(
            role=role, id=self.id, host=socket.gethostname(), pid=os.getpid(), address=address
        )
        self._published = False
        self._refused = Notice(logging.WARNING, after=1.0)

    def start(self) -> None:
        super().start()
        threading.Thread(target=self._keep, name="shoal-lease", daemon=True).start()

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

    def close(self) -> None:
        with self.changed:
            self._closed = True
        if self.lease:
            with suppress(StoreError):  # then it ends by itself
                self.store.revoke(self.lease)
        super().close()

    def _keep(self) -> None:
        # Not before the first view: that one must not show what this process set off.
        self.wait_for(lambda: self.first_look or self._closed)
        while not self._closed:
            try:
                self._renew()
                self._refused.show("")
                self.wait_for(lambda: self._closed or not self._published, self.ttl / 3)
            except StoreError as error:
                if not self.wait_for(lambda: self._closed, RETRY_SECONDS):
                    self._refused.show(f"cannot keep a lease: {error}")

    def _renew(self) -> None:
        if self.lease and not self.store.renew(self.lease) and not self._closed:
            log.warning("this process was silent for longer than its lease; it registers again")
            self.lease = 0
        if not self.lease:
            self._published = False
            self.lease = self.store.grant(self.ttl)
        if not self._published:
            value = encode(self.member)
            written = self.store.write(MEMBER_PREFIX + self.id, value, lease=self.lease)
            with self.changed:
                self._published = bool(written) and value == encode(self.member)
                self.member.since = self.member.since or written or 0
