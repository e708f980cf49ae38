"""The optimizers' classes that a shard may run. The network only chooses among them, by name.

A launcher's trainers *offer* the classes of their script in a file that has no name, which only the
launcher's own children inherit.
"""

import base64
import json
import os
import pickle
import pkgutil
import sys
from collections.abc import Iterable
from contextlib import suppress

from shoal.errors import ShoalError
from shoal.update_rules.registry import STOCK_PREFIX


class NotOfferedError(Exception):
    """Not yet: the script may still be starting."""


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def offer(descriptor: int, kind: type) -> None:
    import cloudpickle  # unlike pickle, it takes a class from the script itself

    try:
        pickled = base64.b64encode(cloudpickle.dumps(kind)).decode()
    except (pickle.PicklingError, TypeError) as error:
        raise ShoalError(
            f"Cannot hand {kind.__name__} to the shards: {error}. Put it in a module of its own."
        ) from None
    os.write(descriptor, f"\n{json.dumps([class_name(kind), sys.path, pickled])}\n".encode())


class Allowed:
    def __init__(self, names: Iterable[str] = (), offers: int | None = None) -> None:
        """`offers` is the descriptor of a launcher's file."""
        self._named = {class_name(kind): kind for kind in map(_import, names)}
        self._offers = offers

    def find(self, name: str) -> type:
        from shoal.update_rules.torch_class import stock_class

        stock = stock_class(name) if name.startswith(STOCK_PREFIX) else None
        if kind := stock or self._named.get(name):
            return kind
        if self._offers is not None:
            return _offered(self._offers, name)
        remedy = f"start every shard with --allow-optimizer {name}"
        if name.startswith("__main__.") or "<locals>" in name:
            remedy = "put it in a module, and start every shard with --allow-optimizer MODULE.CLASS"
        raise ShoalError(f"it may not run the optimizer {name!r}. If you trust that, {remedy}")


def _import(name: str) -> type:
    sys.path.append(os.getcwd())  # last, so that it shadows nothing
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ShoalError(
            f"Cannot import {name!r} for --allow-optimizer: {error}. Name it as MODULE.CLASS, and "
            "install the module or put it in PYTHONPATH."
        ) from None
    if not isinstance(kind, type) or not hasattr(kind, "add_param_group"):
        raise ShoalError(f"{name!r} is no torch optimizer. Give --allow-optimizer such a class.")
    return kind


def _offered(descriptor: int, name: str) -> type:
    for line in reversed(os.pread(descriptor, os.fstat(descriptor).st_size, 0).splitlines()):
        with suppress(json.JSONDecodeError):  # its writer was killed
            offered, paths, pickled = json.loads(line)
            if offered == name:
                sys.path += [path for path in paths if path not in sys.path]
                kind: type = pickle.loads(base64.b64decode(pickled))
                return kind
    raise NotOfferedError(
        f"no trainer of its node has offered the optimizer {name!r} yet, and --allow-optimizer does "
        "not name it"
    )
