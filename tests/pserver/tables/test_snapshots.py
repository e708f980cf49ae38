"""Snapshots of a table equal a plain copy of it, whatever is pushed while they are written."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.checkpoint import tables as stored
from shoal.checkpoint.parts import Parts, write_part
from shoal.checkpoint.weights import Weights
from shoal.proto.job_pb2 import Manifest
from shoal.pserver.tables import snapshot
from shoal.pserver.tables.tables import Tables
from shoal.tensors.rows import buckets_of
from tests.pserver.tables.test_table import SPEC, add

IDS = np.arange(2000)


class Cluster:
    def __init__(self, folder, random):
        self._folder, self._random = folder, random
        self.values, self.last = np.zeros(len(IDS)), (folder, Manifest())
        self.load(1)

    def load(self, slots):
        self._shards = [Tables(SPEC, slot, slots, 0) for slot in range(slots)]
        for shard in self._shards:
            shard.load(Parts(*self.last), self.last[1])
        self.values = sum(shard.all[0].look_up(IDS)[:, 0] for shard in self._shards)

    def push(self, count):
        ids = self._random.choice(IDS, count, replace=False)
        self.values[ids] += 1
        for slot, shard in enumerate(self._shards):
            own = ids[np.isin(stored.bucket_of(ids), buckets_of(slot, len(self._shards)))]
            add(shard.all[0], own, np.ones(len(own)))

    def save(self, number, commit):
        @contextmanager
        def between_pushes():
            self.push(self._random.choice([0, 5]))
            yield

        (folder := self._folder / str(number)).mkdir()
        manifest, expected = Manifest(spec=SPEC), self.values.copy()
        taken = [shard.chain.snapshot(self.last[1].rows) for shard in self._shards]
        for slot, (shard, rows) in enumerate(zip(self._shards, taken, strict=True)):
            shard.chain.note_written(files := rows.write(folder, between_pushes))
            rows.end()
            manifest.rows.extend(files)
            manifest.parts.append(write_part(folder, slot, shard.runs()))
        layers = Weights(folder, manifest).tables["t"].layers
        found = np.zeros(len(IDS))
        for ids, weights in zip(layers.column("ids"), layers.column("weight"), strict=True):
            found[ids] += weights[:, 0]
        assert (found == expected).all() and layers.count() == np.count_nonzero(expected)
        if commit:
            self.last, self.committed = (folder, manifest), expected


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([0, 9, 9, 9, 300, 1900]), st.integers(0, 11)), max_size=14)
)
def test_through_failed_commits_and_resizes(rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(snapshot, "_SCANNED_ROWS", 500),
        patch.object(stored, "LEAST_FILE_BYTES", 16_000),
    ):
        cluster = Cluster(Path(folder), np.random.default_rng(0))
        cluster.push(1500)
        for number, (changed, then) in enumerate(rounds):
            cluster.push(changed)
            cluster.save(number, commit=then not in (4, 5))
            if 1 <= then <= 3:
                cluster.load(then)
                assert (cluster.values == cluster.committed).all()
