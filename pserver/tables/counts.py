"""How often each id without a row has been sighted, for `min_count`.

An entry has 48 bits of the id's key, whether it is *fresh*, and a count of 15 bits. At a *turn*, a
bucket forgets the counts that are not fresh, and the rest are fresh no more until their next sighting.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.pserver.tables.entries import (
    COUNT,
    SIZE,
    START,
    Arena,
    Entries,
    after,
    home,
    place,
    remove,
)
from shoal.tensors.prefetch import AHEAD, prefetch
from shoal.tensors.row_kernels import bucket, kernel, key, lean_kernel, u64
from shoal.tensors.rows import BUCKETS, MOST_COUNT, Ids, Sightings

_FRESH = u64(MOST_COUNT + 1)
_MOST_LOAD = 0.85


class Counts:
    def __init__(self, stored: Sequence[Arena] = (), buckets: range = range(0)) -> None:
        self._entries, self._fresh = Entries(_MOST_LOAD), np.zeros(BUCKETS, np.int64)
        if stored:
            self._entries.grow(np.array([len(stored[n]) * (n in buckets) for n in range(BUCKETS)]))
            for number in buckets:
                self._fresh[number] = np.count_nonzero(stored[number] & _FRESH)
                _place_all(
                    self._entries.heads[number], self._entries.arena, np.array(stored[number])
                )

    @property
    def size(self) -> int:
        return int(self._entries.heads[:, COUNT].sum())

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes

    def by_bucket(self) -> list[Arena]:
        return [self._entries.of(number) for number in range(BUCKETS)]

    def admit(self, ids: Ids, sightings: Sightings, min_count: int) -> NDArray[np.bool_]:
        """Add the sightings. Return which ids have reached the count, and forget those."""
        self._entries.make_room(ids[sightings < min_count])
        entries, admitted = self._entries, np.zeros(len(ids), np.bool_)
        _admit(entries.heads, entries.arena, self._fresh, ids, sightings, min_count, admitted)
        return admitted

    def turn(self, most_fresh: Ids | int) -> None:
        """Turn each bucket that has more fresh counts than that."""
        if (due := np.flatnonzero(self._fresh > most_fresh)).size:
            _turn(self._entries.heads, self._entries.arena, due)
            self._fresh[due] = 0


@lean_kernel
def _admit(
    heads: Ids,
    arena: Arena,
    fresh: Ids,
    ids: Ids,
    sightings: Sightings,
    min_count: int,
    admitted: NDArray[np.bool_],
) -> None:
    for i in range(ids.size):
        if i + AHEAD < ids.size:
            hashed = key(ids[i + AHEAD])
            prefetch(arena, home(heads[bucket(hashed)], hashed << u64(16)))
        number, tag = bucket(key(ids[i])), key(ids[i]) << u64(16)
        head = heads[number]
        at = home(head, tag)
        while arena[at] and arena[at] ^ tag >= u64(1 << 16):
            at = after(head, at)
        count = np.int64(arena[at] & u64(MOST_COUNT)) + np.int64(np.maximum(1, sightings[i]))
        fresh[number] -= arena[at] & _FRESH > 0
        if count < min_count:
            head[COUNT] += arena[at] == 0
            arena[at] = tag | _FRESH | u64(count)
            fresh[number] += 1
        else:
            admitted[i] = True
            if arena[at]:
                remove(head, arena, at)


@lean_kernel
def _place_all(head: Ids, arena: Arena, entries: Arena) -> None:
    for entry in entries:
        place(head, arena, entry)


@kernel
def _turn(heads: Ids, arena: Arena, buckets: Ids) -> None:
    for number in buckets:
        head = heads[number]
        own = arena[head[START] : head[START] + head[SIZE]]
        before = own.copy()
        own[:], head[COUNT] = 0, 0
        for entry in before:
            if entry & _FRESH:
                place(head, arena, entry ^ _FRESH)
