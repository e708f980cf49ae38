"""Keeps a forked child, such as a DataLoader's worker, away from its parent's job."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_actions: dict[object, Callable[[], object]] = {}
# Never freed in a child, since freeing a channel or a generator has effects of its own.
_inherited: list[object] = []
_forking = threading.local()


@contextmanager
def in_children(action: Callable[[], object]) -> Iterator[None]:
    """Until the block ends, each forked child runs this first, and keeps what it returns."""
    _actions[key := object()] = action
    try:
        yield
    finally:
        _actions.pop(key, None)


def _before_fork() -> None:
    """A SIGTERM that met the parent's handler in a new child would be lost, and a Pool would hang."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    try:
        _inherited.extend((action, action()) for action in _actions.values())
        _actions.clear()
    finally:
        _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
