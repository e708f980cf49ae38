"""Turns SIGTERM into an orderly exit while a job runs."""

import signal
import threading

from shoal.process.exits import LEFT


class Termination:
    """A script that handles SIGTERM itself, or trains in another thread, is left alone."""

    def __init__(self) -> None:
        self.requested = False
        # Set during a push: leaving between two shards would cost them their last checkpoint.
        self.deferred = False
        self._installed = False

    def __enter__(self) -> None:
        main = threading.current_thread() is threading.main_thread()
        self._installed = main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if self._installed:
            signal.signal(signal.SIGTERM, self._handle)

    def __exit__(self, *_: object) -> None:
        if self._installed:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def resume(self) -> None:
        self.deferred = False
        if self.requested:
            raise SystemExit(LEFT)

    def _handle(self, *_: object) -> None:
        self.requested = True
        if not self.deferred:
            raise SystemExit(LEFT)
