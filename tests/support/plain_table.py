"""The rules of min_count, steps_to_live and max_rows, as the docs state them, in plain Python."""

import copy
from collections import defaultdict
from functools import cache

import numpy as np

from shoal.checkpoint.tables.fields import keys


@cache
def key_of(id):
    return int(keys(np.array([id]))[0])


class PlainTable:
    def __init__(self):
        self.updates, self._stamps = {}, {}  # by id: how often its row was trained, and when last
        self._counts, self._fresh = {}, set()
        self._clock = self.evicted = 0

    @property
    def held_back(self):
        return len(self._counts)

    def copy(self):
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def step(self, sightings, bounds):
        """`sightings` has how often the step has seen each of its ids."""
        self._clock += 1
        for id, count in sightings.items():
            count += self._counts.pop(id, 0)
            self._fresh.discard(id)
            if id in self.updates or count >= bounds.min_count:
                self.updates[id], self._stamps[id] = self.updates.get(id, 0) + 1, self._clock
            else:
                self._counts[id] = count
                self._fresh.add(id)
        self._forget_counts(bounds)
        self._evict(bounds)

    def _forget_counts(self, bounds):
        if not bounds.min_count:
            self._counts, self._fresh = {}, set()
        due = bounds.steps_to_live and self._clock % bounds.steps_to_live == 0
        for bucket, ids in _by_bucket(self._counts):
            if due or len(self._fresh.intersection(ids)) > _share(bucket, bounds):
                for id in set(ids) - self._fresh:
                    del self._counts[id]
                self._fresh -= set(ids)

    def _evict(self, bounds):
        for bucket, ids in _by_bucket(
            self.updates if bounds.steps_to_live or bounds.max_rows else ()
        ):
            ids.sort(key=lambda id: (self._stamps[id], key_of(id)), reverse=True)
            for rank, id in enumerate(ids):
                too_old = 0 < bounds.steps_to_live <= self._clock - self._stamps[id]
                if too_old or rank >= _share(bucket, bounds):
                    del self.updates[id], self._stamps[id]
                    self.evicted += 1


def _by_bucket(ids):
    buckets = defaultdict(list)
    for id in ids:
        buckets[key_of(id) >> 56].append(id)
    return buckets.items()


def _share(bucket, bounds):
    most = bounds.max_rows or 2**60
    return (bucket + 1) * most // 256 - bucket * most // 256
