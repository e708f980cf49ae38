"""An optimizer's options and state as JSON, which keeps tuples and dicts apart from lists."""

from collections.abc import Callable
from typing import Any

_TUPLE, _DICT, _OTHER = "tuple", "dict", "other"


def to_plain(value: Any, other: Callable[[Any], Any]) -> Any:
    """`other` gives the JSON for what has none, or raises."""
    if isinstance(value, int | float | str | None):
        return value
    if type(value) in (list, tuple):
        items = [to_plain(item, other) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {_DICT: {key: to_plain(item, other) for key, item in value.items()}}
    return {_OTHER: other(value)}


def from_plain(plain: Any, other: Callable[[Any], Any] = lambda same: same) -> Any:
    if isinstance(plain, list):
        return [from_plain(item, other) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if _TUPLE in plain:
        return tuple(from_plain(plain[_TUPLE], other))
    if _DICT in plain:
        return {key: from_plain(item, other) for key, item in plain[_DICT].items()}
    return other(plain[_OTHER])
