"""All that a table has besides its rows. A checkpoint keeps it in its parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.parts import STEP, Parts, Run
from shoal.checkpoint.tables.fields import SEED, keys
from shoal.tensors.rows import BUCKET_SHIFT, BUCKETS, Ids

_CLOCK, _FLOORS, _EVICTED, _COUNTS, _COUNTED = "clock", "floors", "evicted", "counts", "counted"
IN_BUCKET = np.uint64((1 << BUCKET_SHIFT) - 1)  # the bits of a key that its bucket leaves open


@dataclass
class Metadata:
    seed: int = 0
    steps: int = 0  # its optimizer's updates of it
    clock: int = 0  # all its updates, in earlier jobs too
    # A bucket evicts in order of (stamp, key), so no file lists the evicted rows. They are those
    # below the bucket's floor, which is such a pair.
    floors: Ids = field(default_factory=lambda: np.zeros((BUCKETS, 2), np.int64))
    evicted: Ids = field(default_factory=lambda: np.zeros(BUCKETS, np.int64))
    counts: Sequence[NDArray[np.uint64]] = ()  # by bucket: see pserver/tables/counts.py

    @classmethod
    def read(cls, parts: Parts, name: str) -> "Metadata":
        found = cls(parts.number(name, SEED), parts.steps(name), parts.number(name, _CLOCK))
        parts.read(name, _FLOORS, 0, found.floors.reshape(-1))
        parts.read(name, _EVICTED, 0, found.evicted)
        parts.read(name, _COUNTED, 0, sizes := np.zeros(BUCKETS, np.int64))
        if runs := parts.runs(name, _COUNTS):
            found.counts = counts = [np.empty(0, np.uint64)] * BUCKETS
            for first, stop in zip(starts := sorted(runs), [*starts[1:], BUCKETS], strict=True):
                counts[first:stop] = np.split(runs[first].mapped(), sizes[first:stop].cumsum())[:-1]
        return found

    def runs(self, name: str, buckets: range) -> Iterator[Run]:
        first, own = buckets.start, slice(buckets.start, buckets.stop)
        for each, value in {SEED: self.seed, STEP: self.steps, _CLOCK: self.clock}.items():
            yield Run(name, each, first, np.array([value]))
        if self.evicted[own].any():
            yield Run(name, _FLOORS, 2 * first, self.floors[own].reshape(-1))
            yield Run(name, _EVICTED, first, self.evicted[own])
        if counts := self.counts[own]:
            yield Run(name, _COUNTED, first, np.array([len(bucket) for bucket in counts]))
            yield Run(name, _COUNTS, first, np.concatenate(counts))

    def for_new_base(self) -> "Metadata":
        """For rows among which none has been evicted."""
        return Metadata(self.seed, self.steps, self.clock, counts=self.counts)

    def are_alive(self, ids: Ids, stamps: NDArray[np.uint32] | int) -> NDArray[np.bool_]:
        hashed = keys(ids)
        stamp, key = self.floors[hashed >> np.uint64(BUCKET_SHIFT)].T
        alive: NDArray[np.bool_] = (stamps == stamp) & ((hashed & IN_BUCKET).view(np.int64) >= key)
        alive |= stamps > stamp
        return alive
