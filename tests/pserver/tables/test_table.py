"""A shard's table on its own: its index, its growth and its share of a checkpoint."""

import numpy as np
import pytest

from shoal.checkpoint.tables.fields import keys
from shoal.checkpoint.tables.metadata import Metadata
from shoal.errors import ShoalError
from shoal.process.settings import Settings
from shoal.proto import job_pb2
from shoal.pserver.optim.options import PackedOptions
from shoal.pserver.tables import entries
from shoal.pserver.tables.table import ShardTable
from shoal.tensors.rows import MOST_STEPS, Bounds, Rows, buckets_of
from tests.simulation.model import SGD

SPEC = job_pb2.Spec(
    tables=[job_pb2.Table(name="t", dim=3, group=0)],
    groups=[job_pb2.Group(optimizer="SGD", options=SGD)],
)
OPTIONS = PackedOptions(SPEC.groups).of(b"").kernels


def new_table(slot=0, slots=1):
    return ShardTable(SPEC, SPEC.tables[0], buckets_of(slot, slots), Metadata())


def add(table, ids, values, *more):
    values = np.repeat(np.asarray(values, np.float32)[:, None], 3, 1)
    table.update(Rows(True, 0, ids, values, *more), 1.0, OPTIONS)


@pytest.fixture(scope="module")
def filled():
    """The table, its ids, and what each row holds."""
    random, table = np.random.default_rng(0), new_table()
    ids = np.concatenate([np.arange(-50_000, 50_000), random.integers(-(2**63), 2**63, 100_000)])
    expected = np.zeros(len(ids))
    for size in (1, 7, 300, *[20_000] * 30):
        chosen, values = random.choice(len(ids), size, False), random.integers(1, 9, size)
        add(table, ids[chosen], values)
        expected[chosen] += values
    return table, ids, expected


def test_it_agrees_with_a_plain_array_as_it_grows_and_reading_creates_nothing(filled):
    table, ids, expected = filled
    assert (table.look_up(ids) == expected[:, None]).all()
    assert table.size().rows == np.count_nonzero(expected) < len(ids)
    assert table.size().bytes < (24 + 18) * table.size().rows


def test_large_buckets_grow_one_by_one(monkeypatch):
    monkeypatch.setattr(entries, "_FEW", 20_000)
    table = new_table()
    for ids in np.arange(400_000).reshape(40, -1):
        add(table, ids, ids)
    assert (table.look_up(np.arange(400_000))[:, 0] == np.arange(400_000)).all()


def test_a_capped_table_uses_the_memory_of_its_evicted_rows_and_counts_again():
    table, sizes = new_table(), []
    for ids in np.arange(1_200_000).reshape(-1, 4000):
        add(table, ids, ids, Bounds(2, 0, 25_600), (1 + ids % 2).astype(np.uint32))
        sizes.append(table.size())
    assert sizes[-1].bytes < 1.1 * sizes[60].bytes
    assert (sizes[-1].rows, sizes[-1].evicted) == (25_600, 600_000 - 25_600)
    assert 25_600 < sizes[-1].held_back < 2.2 * 25_600


def test_a_row_of_16_in_float16_under_row_wise_adagrad_takes_at_most_72_bytes():
    spec = job_pb2.Spec(groups=[job_pb2.Group(optimizer="RowWiseAdagrad", options={"lr": 1})])
    described = job_pb2.Table(dim=16, group=0, dtype="float16")
    table, options = ShardTable(spec, described, range(256), Metadata()), PackedOptions(spec.groups)
    for ids in np.arange(500_000).reshape(-1, 20_000):
        table.update(Rows(True, 0, ids, np.ones((20_000, 16), "f")), 1.0, options.of(b"").kernels)
        assert table.size().bytes <= 72 * table.size().rows


def test_a_table_that_evicts_ends_with_its_stamps():
    table = ShardTable(SPEC, SPEC.tables[0], range(256), Metadata(clock=MOST_STEPS - 1))
    add(table, np.arange(1), [1], Bounds(steps_to_live=5))
    assert table.size().rows == 1
    with pytest.raises(ShoalError, match="'t' has had 4,294,967,295 steps"):
        add(table, np.arange(1), [1], Bounds(steps_to_live=5))


def test_ids_whose_entries_look_alike_get_rows_of_their_own():
    ids = np.arange(4_000_000)
    seen = keys(ids) & np.uint64(0xFF000000FFFFFFFF)  # the bucket, and what an entry holds
    order = np.argsort(seen)
    (at, *_) = np.flatnonzero(np.diff(seen[order]) == 0)
    pair, table = ids[order[at : at + 2]], new_table()
    add(table, pair[:1], [1])
    assert table.look_up(pair)[:, 0].tolist() == [1, 0]
    add(table, pair[1:], [2])
    assert table.look_up(pair)[:, 0].tolist() == [1, 2]


def test_rows_of_another_shard_or_width_do_not_fit():
    ids = np.arange(100)
    assert new_table().fits(Rows(True, 0, ids, np.zeros((100, 3), np.float32)))
    assert not new_table().fits(Rows(True, 0, ids, np.zeros((100, 4), np.float32)))
    assert not new_table(0, 2).fits(Rows(True, 0, ids, np.zeros((100, 3), np.float32)))


def test_sizes_are_written_as_for_kubernetes():
    sizes = {"2G": 2 * 10**9, "1.5Gi": 3 << 29, "512 MiB": 1 << 29, "2000000": 2_000_000}
    assert {text: Settings.load({"max_memory": text}).max_memory for text in sizes} == sizes
    with pytest.raises(ShoalError, match="--max-memory must be a size"):
        Settings.load({"max_memory": "8"})
