"""What trainers and shards both do with ids and rows.

`key` and `first_values` are part of the checkpoint format: they must never change.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import NormalDist
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from shoal.tensors.rows import BUCKET_SHIFT, BUCKETS, Ids, Rows, Values

F = TypeVar("F", bound=Callable[..., Any])

u64 = np.uint64
f32 = np.float32
inline = numba.njit(error_model="numpy", inline="always")


def kernel(function: F, **options: Any) -> F:
    """Compiled at its first call, and cached on disk wherever numba finds a folder to write to."""
    compiled = numba.njit(error_model="numpy", nogil=True, **options)(function)
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(F, compiled)


def lean_kernel(function: F) -> F:
    """For one that allocates nothing. numba then counts no references, which slows each row's view."""
    return kernel(function, _nrt=False)


# Interpolating quantiles takes only + and *, which give the same bits on every machine.
_KNOTS = 4096
_QUANTILES = np.array(
    [round(NormalDist().inv_cdf((k + 0.25) / (_KNOTS + 0.5)), 6) for k in range(_KNOTS + 1)], f32
)


@inline
def scramble(value: u64, seed: u64) -> u64:
    """As shoal.data.permutation.scramble."""
    x = (value + u64(1)) * u64(0x9E3779B97F4A7C15) + seed
    x = (x ^ x >> u64(30)) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> u64(27)) * u64(0x94D049BB133111EB)
    return x ^ x >> u64(31)


@inline
def key(id: int) -> u64:
    return scramble(u64(id), u64(0))


@inline
def bucket(key: u64) -> np.int64:
    return np.int64(key >> u64(BUCKET_SHIFT))


@lean_kernel
def first_values(id: int, seed: int, std: float, out: Values) -> None:
    """Normal values that depend on nothing else."""
    row = scramble(u64(id), key(seed))
    for column in range(out.size):
        bits = np.int64(scramble(u64(column), row) >> u64(32))
        low, high = _QUANTILES[bits >> 20], _QUANTILES[(bits >> 20) + 1]
        out[column] = f32(std) * (low + (high - low) * (f32(bits & 0xFFFFF) * f32(2.0**-20)))


@kernel
def distinct(ids: Ids, padded: bool, padding: int) -> tuple[Ids, Ids]:
    """The distinct ids in order of bucket, and each id's place in them. Padding's is the next."""
    size = 16
    while size < 2 * ids.size:
        size *= 2
    seen, found, count = np.full(size, -1, np.int32), np.empty(ids.size, np.int64), 0
    places, starts = np.empty(ids.size, np.int64), np.zeros(BUCKETS + 1, np.int64)
    for i in range(ids.size):
        if padded and ids[i] == padding:
            places[i] = -1
            continue
        hashed = key(ids[i])
        at = np.int64(hashed & u64(size - 1))
        while seen[at] >= 0 and found[seen[at]] != ids[i]:
            at = (at + 1) & (size - 1)
        if seen[at] < 0:
            seen[at], found[count] = count, ids[i]
            starts[bucket(hashed) + 1] += 1
            count += 1
        places[i] = seen[at]
    for number in range(BUCKETS):
        starts[number + 1] += starts[number]
    ordered, moved = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        home = bucket(key(found[i]))
        moved[i], ordered[starts[home]] = starts[home], found[i]
        starts[home] += 1
    for i in range(ids.size):
        places[i] = moved[places[i]] if places[i] >= 0 else count
    return ordered, places


@kernel
def are_distinct_within(ids: Ids, first_bucket: int, stop_bucket: int) -> bool:
    found = distinct(ids, False, 0)[0]
    if found.size < ids.size or not ids.size:
        return bool(found.size == ids.size)
    return bool(first_bucket <= bucket(key(found[0])) and bucket(key(found[-1])) < stop_bucket)


@kernel
def bucket_counts(ids: Ids) -> Ids:
    counts = np.zeros(BUCKETS, np.int64)
    for id in ids:
        counts[bucket(key(id))] += 1
    return counts


@kernel
def cuts(ids: Ids, buckets: Ids) -> Ids:
    """How many ids come before each of these buckets."""
    return np.concatenate((np.zeros(1, np.int64), bucket_counts(ids).cumsum()))[buckets]


@lean_kernel
def add_rows(total: Values, places: Ids, values: Values, weight: float) -> None:
    """total[places] += weight * values, in order."""
    for i in range(places.size):
        out, row = total[places[i]], values[i]
        for column in range(row.size):
            out[column] += f32(weight) * row[column]


@lean_kernel
def copy_rows(flat: Values, starts: Ids, values: Values, outward: bool) -> None:
    """Between `values` and the rows at `starts` in a piece, whose ends may cut a row."""
    for i in range(starts.size):
        start = starts[i]
        for column in range(max(0, -start), min(values.shape[1], flat.size - start)):
            if outward:
                values[i, column] = flat[start + column]
            else:
                flat[start + column] = values[i, column]


@kernel
def search(stored: Ids, ids: Ids, found: NDArray[np.bool_]) -> tuple[Ids, Ids]:
    """Find more of `ids` in `stored`, which is in order of key. Return their places in both."""
    wanted, places, count = np.empty_like(ids), np.empty_like(ids), 0
    for i in range(ids.size):
        hashed, low, high = key(ids[i]), 0, stored.size
        if found[i] or hashed < key(stored[0]) or hashed > key(stored[-1]):
            continue
        while low < high:
            middle = (low + high) // 2
            if key(stored[middle]) < hashed:
                low = middle + 1
            else:
                high = middle
        if stored[low] == ids[i]:
            found[i], wanted[count], places[count] = True, i, low
            count += 1
    return wanted[:count], places[:count]


@lean_kernel
def fill_unseen(ids: Ids, found: NDArray[np.bool_], seed: int, std: float, out: Values) -> None:
    for i in range(ids.size):
        if not found[i]:
            first_values(ids[i], seed, std, out[i])


def summed(parts: Sequence[Rows], weights: Sequence[float]) -> Rows:
    """The weighted sum, in order, of gradients of one table or tensor. Its ids are as `distinct`'s."""
    first = parts[0]
    ids, places = distinct(np.concatenate([part.ids for part in parts]), False, 0)
    total, start = np.zeros((len(ids), first.values.shape[1]), np.float32), 0
    sightings = None if first.sightings is None else np.zeros(len(ids), np.uint32)
    for part, weight in zip(parts, weights, strict=True):
        own, start = places[start : start + len(part.ids)], start + len(part.ids)
        add_rows(total, own, part.values, weight)
        if sightings is not None and part.sightings is not None:
            sightings[own] += part.sightings
    return Rows(first.table, first.number, ids, total, first.bounds, sightings)
