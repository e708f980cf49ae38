"""Tables and their snapshots equal a plain model of the rules, whatever is pushed meanwhile."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.checkpoint.parts import Parts, write_part
from shoal.checkpoint.tables import files
from shoal.checkpoint.tables.fields import bucket_of
from shoal.checkpoint.weights import Weights
from shoal.proto.job_pb2 import Manifest
from shoal.pserver.tables import snapshot
from shoal.pserver.tables.tables import Tables
from shoal.tensors.rows import UNBOUNDED, Bounds, buckets_of
from tests.pserver.tables.test_table import SPEC, add
from tests.support.plain_table import PlainTable

# Half are in two buckets, which so have more rows than their queues hold.
_MANY = np.arange(1000, 200_000)
IDS = np.concatenate([np.arange(1000), _MANY[bucket_of(_MANY) % 128 == 7][:1000]])


class Cluster:
    def __init__(self, folder, random):
        self._folder, self._random, self.bounds = folder, random, UNBOUNDED
        self.last, self._committed = (folder, Manifest()), PlainTable()
        self.load(1)

    def load(self, slots):
        self._shards = [Tables(SPEC, slot, slots, 0) for slot in range(slots)]
        for shard in self._shards:
            shard.load(Parts(*self.last), self.last[1])
        self.plain = self._committed.copy()
        self.check()

    def push(self, count):
        ids = self._random.choice(IDS, count, replace=False)
        sightings = self._random.choice([1, 1, 1, 2], count).astype(np.uint32)
        self.plain.step(dict(zip(ids.tolist(), sightings.tolist(), strict=True)), self.bounds)
        for slot, shard in enumerate(self._shards):
            own = np.isin(bucket_of(ids), buckets_of(slot, len(self._shards)))
            counted = sightings[own] if self.bounds.min_count else None
            add(shard.all[0], ids[own], np.ones(own.sum()), self.bounds, counted)

    def check(self):
        values = sum(shard.all[0].look_up(IDS)[:, 0] for shard in self._shards)
        assert values.tolist() == [self.plain.updates.get(id, 0) for id in IDS.tolist()]
        sizes = np.sum(
            [(s.rows, s.evicted, s.held_back) for t in self._shards for s in t.sizes()], 0
        )
        assert tuple(sizes) == (len(self.plain.updates), self.plain.evicted, self.plain.held_back)

    def save(self, number, commit):
        @contextmanager
        def between_pushes():
            if self._random.random() < 0.3:
                self.push(self._random.choice([5, 5, 60]))
            yield

        (folder := self._folder / str(number)).mkdir()
        manifest, expected = Manifest(spec=SPEC), self.plain.copy()
        manifest.parts.extend(write_part(folder, n, t.runs()) for n, t in enumerate(self._shards))
        taken = [shard.chain.snapshot(self.last[1].rows) for shard in self._shards]
        for shard, rows in zip(self._shards, taken, strict=True):
            shard.chain.note_written(written := rows.write(folder, between_pushes))
            rows.end()
            manifest.rows.extend(written)
        table = Weights(folder, manifest).tables["t"]
        chunks = zip(table.column("ids"), table.column("weight"), strict=True)
        found = [pair for ids, rows in chunks for pair in zip(ids, rows[:, 0], strict=True)]
        assert sorted(found) == sorted(expected.updates.items())
        if commit:
            self.last, self._committed = (folder, manifest), expected


def play(rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(snapshot, "_SCANNED_ROWS", 500),
        patch.object(files, "LEAST_FILE_BYTES", 16_000),
    ):
        cluster = Cluster(Path(folder), np.random.default_rng(0))
        cluster.push(1500)
        for number, (changed, then, bounds) in enumerate(rounds):
            cluster.bounds = bounds or cluster.bounds
            cluster.push(changed)
            cluster.save(number, commit=then not in (4, 5))
            cluster.check()
            if 1 <= then <= 3:
                cluster.load(then)
        return cluster


def rounds_of(bounds):
    changed = st.sampled_from([0, 9, 9, 9, 300, 1900])
    return st.lists(st.tuples(changed, st.integers(0, 11), bounds), min_size=4, max_size=14)


@settings(max_examples=20)
@given(rounds_of(st.none()))
def test_through_failed_commits_and_resizes(rounds):
    play(rounds)


BOUNDS = st.builds(
    Bounds,
    st.sampled_from([0, 2, 3]),
    st.sampled_from([0, 1, 3, 12]),
    st.sampled_from([0, 100, 700, 20_000, 80_000]),
)


@settings(max_examples=60)
@given(rounds_of(st.none() | BOUNDS))
def test_admission_ageing_and_the_cap_as_they_change(rounds):
    play(rounds)


def test_a_checkpoint_shrinks_with_its_table():
    whole, shrunk = (
        play([(0, 0, None), (0, then, None), (9, 0, bounds)]).last[1].rows
        for then, bounds in ((0, None), (1, Bounds(max_rows=256)))
    )
    assert any(file.delta for file in whole) and not any(file.delta for file in shrunk)
    assert 4 * sum(file.part.size for file in shrunk) < sum(file.part.size for file in whole)
