"""Asking a job to stop."""

from collections.abc import Callable
from contextlib import suppress

from shoal.cluster.store.interface import StoreError
from shoal.cluster.view import STOP_KEY
from shoal.cluster.watcher import Watcher


class StopRequest:
    """It is under a lease, so that it does not outlive the asker and stop a later run."""

    def __init__(self, watcher: Watcher, ttl: float) -> None:
        self._watcher, self._ttl, self._lease = watcher, ttl, 0

    def keep(self) -> None:
        """Call this more often than the lease ends."""
        store = self._watcher.store
        with suppress(StoreError):
            if not (self._lease and store.renew(self._lease)):
                self._lease = store.grant(self._ttl)
            if not self._watcher.view.stop:
                store.write(STOP_KEY, b"", lease=self._lease)

    def keep_until(self, done: Callable[[], object]) -> None:
        try:
            while not done():
                self.keep()
                self._watcher.pause(min(1.0, self._ttl / 4))
        finally:
            self.withdraw()

    def withdraw(self) -> None:
        if self._lease:
            with suppress(StoreError):  # then it ends by itself
                self._watcher.store.revoke(self._lease)
