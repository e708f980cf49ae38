"""Keeps a forked child, such as a DataLoader's worker, away from its parent's job."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_actions: dict[object, Callable[[], object]] = {}
# Never freed in a child, since freeing a channel or a generator has effects of its own.
_inherited: list[object] = []


@contextmanager
def in_children(action: Callable[[], object]) -> Iterator[None]:
    """Until the block ends, each forked child runs this first, and keeps what it returns."""
    _actions[key := object()] = action
    try:
        yield
    finally:
        _actions.pop(key, None)


def _after_fork() -> None:
    _inherited.extend((action, action()) for action in _actions.values())
    _actions.clear()


os.register_at_fork(after_in_child=_after_fork)
