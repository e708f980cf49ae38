"""Slow work on a thread of its own, so that the master goes on looking after the job."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from shoal.cluster.watcher import Watcher

T = TypeVar("T")

TICK_SECONDS = 0.25


class Background:
    def __init__(self, watcher: Watcher, meanwhile: Callable[[Callable[[], bool]], None]) -> None:
        """`meanwhile` gets what says that the work is done, and waits if it has nothing to do."""
        self._watcher, self._meanwhile = watcher, meanwhile

    def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Return what `work` does, and call `meanwhile` until then.

        If that raises, the work goes on unheeded. So it must be harmless after the end of the
        term, as all that a paused master may do when it wakes has to be anyway.
        """
        return self.wait(self.start(work, *arguments))

    def start(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work(*arguments))
            except Exception as error:
                outcome.set_exception(error)
            self._watcher.wake()

        threading.Thread(target=run, name="shoal-disk", daemon=True).start()
        return outcome

    def wait(self, outcome: Future[T]) -> T:
        while not outcome.done():
            self._meanwhile(outcome.done)
        return outcome.result()
