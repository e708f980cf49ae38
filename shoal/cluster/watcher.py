"""Keeps a process's view of the store current."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shoal.cluster.store.interface import Snapshot, Store, StoreError
from shoal.cluster.view import View
from shoal.process.logs import Notice

RETRY_SECONDS = 0.2
_WATCH_SECONDS = 10.0


class Look(NamedTuple):
    time: float
    view: View


class Watcher:
    """`changed` is the one condition that a process waits on; the view is replaced under it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.view = View(Snapshot(0, {}))
        self.changed = threading.Condition()
        self.on_view: Callable[[View], None] = lambda view: None
        self.first_look: Look | None = None
        self._closed = False
        self._reading = threading.Lock()
        self._trouble = Notice(logging.WARNING, after=0.5)
        self._waiting = Notice(logging.INFO, after=2.0)

    def start(self) -> None:
        threading.Thread(target=self._watch, name="shoal-watch", daemon=True).start()

    def close(self) -> None:
        with self.changing():
            self._closed = True
        self.store.close()

    def refresh(self) -> View:
        """Read the store now. Raises StoreError."""
        with self._reading:  # or an older read could replace a newer one
            view = View(self.store.read())
            with self.changing():
                self.first_look = self.first_look or Look(time.monotonic(), view)
                self.view = view
        self.on_view(view)
        return view

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the condition, and then wake all who wait on it."""
        with self.changed:
            yield
            self.changed.notify_all()

    def wake(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def wait_for(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        with self.changed:
            return bool(self.changed.wait_for(predicate, timeout))

    def pause(self, seconds: float = RETRY_SECONDS) -> None:
        """Wait before another try, but no longer than until the store has news."""
        revision = self.view.snapshot.revision
        self.wait_for(lambda: self.view.snapshot.revision != revision, seconds)

    def say_waiting(self, what: str = "") -> None:
        """Log what the job waits for, or else `what`, if it goes on for a while."""
        what = self.view.waiting_for(what) if self.first_look else ""
        self._waiting.show(what and f"waiting for {what}")

    def stop_waiting(self) -> None:
        self._waiting.show("")

    def _watch(self) -> None:
        while not self._closed:
            try:
                revision = self.refresh().snapshot.revision
                self._trouble.show("")
                self.store.wait(revision, _WATCH_SECONDS)
            except StoreError as error:
                if not self.wait_for(lambda: self._closed, RETRY_SECONDS):
                    self._trouble.show(f"{error}; waiting for it")
