"""Turns SIGTERM into an orderly exit."""

import signal
import threading
from collections.abc import Callable

from shoal.process.exits import LEFT


class Termination:
    """A trainer's. A script that handles SIGTERM itself, or trains in another thread, is left alone."""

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


def leave_on_signal(leave: Callable[[], None]) -> None:
    """The first SIGTERM or Ctrl-C asks the process to leave in order. A second Ctrl-C ends it."""

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        # A handler runs between any two lines of the main thread, so it must not touch its locks.
        threading.Thread(target=leave, daemon=True).start()

    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle)
