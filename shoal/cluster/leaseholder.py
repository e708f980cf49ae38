"""A watcher that keeps an entry of its own in the store."""

import logging
import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from shoal.cluster.store.interface import Store, StoreError
from shoal.cluster.watcher import RETRY_SECONDS, Watcher
from shoal.process.logs import Notice, log


class Leaseholder(Watcher, ABC):
    """It writes the entry under a lease, and does so again whenever that has ended."""

    def __init__(self, store: Store, ttl: float) -> None:
        super().__init__(store)
        self.lease = 0
        self.ttl = ttl
        self._published = False
        self._refused = Notice(logging.WARNING, after=1.0)

    def register(self) -> None:
        threading.Thread(target=self._keep, name="shoal-lease", daemon=True).start()

    def close(self) -> None:
        with self.changed:
            self._closed = True
        if self.lease:
            with suppress(StoreError):  # then it ends by itself
                self.store.revoke(self.lease)
        super().close()

    @abstractmethod
    def _publish(self) -> None:
        """Write the entry, and set `_published` if the store now has it as it is."""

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
            self._publish()
