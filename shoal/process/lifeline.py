"""Ends a launcher's children when it dies, even by SIGKILL: they watch a pipe that it holds open."""

import os
import signal
import threading

VARIABLE = "_SHOAL_LIFELINE"
_held = False


def hold() -> None:
    """Call this first in any process that a launcher may have started."""
    global _held
    if descriptor := os.environ.pop(VARIABLE, None):
        _held = True
        threading.Thread(target=_watch, args=(int(descriptor),), daemon=True).start()
        # Ctrl-C reaches the whole process group, but the launcher ends its children in order.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def held() -> bool:
    return _held


def _watch(descriptor: int) -> None:
    os.read(descriptor, 1)
    os._exit(1)
