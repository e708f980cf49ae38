"""Schedulers' state as plain numbers, which travel to other trainers without being pickled."""

import copy
import hashlib
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shoal.proto.job_pb2 import ScheduleState

_MOST_VALUES = 1000


class _NotPlainError(Exception):
    pass


class StateCodec:
    """A state has the containers of the `origin`, the state at step 0, with other values in them."""

    def __init__(self, origin: Any, classes: Sequence[type]) -> None:
        self._origin = origin
        self._shape, values = _split(origin)
        names = [kind.__qualname__ for kind in classes]
        self._digest = hashlib.sha256(repr((names, self._shape, values)).encode()).hexdigest()[:16]

    def pack(self, step: int, state: Any) -> ScheduleState | None:
        """None if the state holds other objects, or has grown."""
        if not self._shape:
            return None
        shape, values = _split(state)
        if shape != self._shape:
            return None
        return ScheduleState(step=step, origin=self._digest, values=json.dumps(values))

    def fits(self, packed: ScheduleState) -> bool:
        """It does not if the script's schedulers have been changed since."""
        return packed.origin == self._digest

    def unpack(self, packed: ScheduleState) -> Any:
        values = iter(json.loads(packed.values))

        def restore(old: Any) -> Any:
            return torch.full_like(old, next(values)) if torch.is_tensor(old) else next(values)

        return _mapped(self._origin, restore)


def _split(state: Any) -> tuple[str | None, list[Any]]:
    """Its shape, as text, and its values. A state that is not plain has no shape."""
    values: list[Any] = []

    def take(value: Any) -> bool:
        is_tensor = torch.is_tensor(value) and value.numel() == 1
        plain = is_tensor or isinstance(value, int | float | str | None)
        if not plain or len(values) >= _MOST_VALUES:
            raise _NotPlainError
        values.append(value.item() if is_tensor else value)
        return is_tensor

    try:
        return repr(_mapped(state, take, lambda _: "function")), values
    except _NotPlainError:
        return None, []


def _mapped(
    tree: Any, change: Callable[[Any], Any], on_function: Callable[[Any], Any] = lambda same: same
) -> Any:
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # it may be a Counter
        for key, value in tree.items():
            mapped[key] = _mapped(value, change, on_function)
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(value, change, on_function) for value in tree)
    return on_function(tree) if inspect.isroutine(tree) else change(tree)
