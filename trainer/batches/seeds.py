"""The global random generators, which each batch seeds from its id."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int, *, cuda: bool = True) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every kind of device
    if cuda and torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def generator_states() -> bytes:
    """Of the CPU's generators, for this process's parent."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def set_generator_states(states: bytes) -> None:
    python, numpy, torchs = pickle.loads(states)
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(torch.from_numpy(torchs))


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
