"""Seeded hashing and shuffling. It is our own so that no library's release changes a job's order."""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_ROUNDS = 6


def derive(seed: int, *words: int) -> int:
    """Hash a seed and some numbers to 64 bits, with SplitMix64."""
    for word in words:
        seed = (seed + _GOLDEN * (word + 1)) & _MASK
        seed = ((seed ^ seed >> 30) * _FIRST) & _MASK
        seed = ((seed ^ seed >> 27) * _SECOND) & _MASK
        seed ^= seed >> 31
    return seed


def scramble(values: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """`derive(key, value)` for each value. Distinct values stay distinct."""
    x = (values + np.uint64(1)) * np.uint64(_GOLDEN) + np.uint64(key)
    x = (x ^ x >> np.uint64(30)) * np.uint64(_FIRST)
    x = (x ^ x >> np.uint64(27)) * np.uint64(_SECOND)
    return x ^ x >> np.uint64(31)


def permute(positions: NDArray[np.int64], size: int, key: int) -> NDArray[np.int64]:
    """Look up some positions in a permutation of range(size), without building all of it.

    A Feistel network permutes the next even power of two; what falls outside goes round again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    keys = [derive(key, round_) for round_ in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.arange(values.size)
    while pending.size:
        left, right = values[pending] >> half, values[pending] & low
        for round_key in keys:
            left, right = right, left ^ (scramble(right, round_key) & low)
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
