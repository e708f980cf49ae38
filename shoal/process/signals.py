"""Turns SIGTERM into an orderly exit."""

import _thread
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from shoal.process.exits import LEFT

_AGAIN_SECONDS = 0.01


class Termination:
    """A trainer's. A script that handles SIGTERM itself, or trains in another thread, is left alone."""

    def __init__(self) -> None:
        self.requested = False
        # Set during a push: leaving between two shards would cost them their last checkpoint.
        self.deferred = False
        self._installed = self._left = False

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
            self._leave()

    def _handle(self, _: int, frame: FrameType | None) -> None:
        self.requested = True
        if self.deferred:
            return
        if _in_grpc(frame):
            _thread.start_new_thread(self._signal_again, ())  # which takes no lock, unlike a Thread
        else:
            self._leave()

    def _signal_again(self) -> None:
        time.sleep(_AGAIN_SECONDS)
        if not self._left:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _leave(self) -> NoReturn:
        self._left = True
        raise SystemExit(LEFT)


def _in_grpc(frame: FrameType | None) -> bool:
    """An exception there can leave a call that never ends, and a channel that never closes."""
    return any(f.f_globals.get("__package__") == "grpc" for f, _ in traceback.walk_stack(frame))


def interrupt_on(number: int, interrupt: Callable[[int], NoReturn]) -> None:
    """Have a signal raise what `interrupt` does, as soon as that is safe."""

    def again() -> None:
        time.sleep(_AGAIN_SECONDS)
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def handle(_: int, frame: FrameType | None) -> None:
        if not _in_grpc(frame):
            interrupt(number)
        _thread.start_new_thread(again, ())

    signal.signal(number, handle)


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
