"""The global random generators, which each batch seeds from its id."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# Found once, since each of these ways in costs a few microseconds at every batch.
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_seed_python = super(random.Random, _PYTHON).seed
_seed_numpy = np.random.seed
_seed_torch = torch.default_generator.manual_seed  # torch.manual_seed visits every kind of device
_uses_cuda: Callable[[], bool] = torch.cuda.is_initialized


def seed_all(seed: int) -> None:
    _seed_python(seed)  # with the next line, random.seed for an int
    _PYTHON.gauss_next = None
    _seed_numpy(seed >> 32)
    _seed_torch(seed)
    if _uses_cuda():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    """What a script draws after a job must not depend on which batches its trainer ran."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
