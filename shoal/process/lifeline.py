"""Ends a launcher's children when it dies, even by SIGKILL: they watch a pipe that it holds open.

They also inherit the file in which its trainers offer optimizers to its shards.
"""

import os
import signal
import threading

VARIABLE = "_SHOAL_LIFELINE"
_offers: int | None = None


def hold() -> None:
    """Call this first in any process that a launcher may have started."""
    global _offers
    if descriptors := os.environ.pop(VARIABLE, None):
        pipe, _offers = map(int, descriptors.split(","))
        threading.Thread(target=_watch, args=(pipe,), daemon=True).start()
        # Ctrl-C reaches the whole process group, but the launcher ends its children in order.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def held() -> bool:
    return _offers is not None


def offers() -> int | None:
    return _offers


def _watch(descriptor: int) -> None:
    os.read(descriptor, 1)
    os._exit(1)
