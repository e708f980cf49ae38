"""Embedding tables whose rows show every mistake.

Each record has a row, whose first column counts it. Batches also share a few rows, and Adagrad moves
the other columns by a gradient that depends on the weights and on all the rows that were looked up.

A second table has every bound, and 16-bit rows. Its ids crowd into a bucket of each shard.
"""

import numpy as np

from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables.fields import IDS, STAMP, bucket_of
from shoal.checkpoint.tables.layers import ALL_BUCKETS
from shoal.checkpoint.tables.metadata import Metadata
from shoal.proto import job_pb2
from shoal.tensors.row_kernels import distinct, fill_unseen
from shoal.tensors.rows import Bounds, Rows

NAME, DIM, SHARED = "table.weight", 3, 4
_SEED, _STD = 5, 0.1
ADAGRAD = {"lr": 1, "weight_decay": 0, "maximize": 0, "lr_decay": 0, "eps": 1e-10}
ADAGRAD["initial_accumulator_value"] = 0
# How far a column has moved after n gradients of 1. It is right only if Adagrad's state is too.
_MOVED = np.concatenate(([0], np.cumsum(np.arange(1, 100) ** -0.5)))
BOUNDED, BOUNDS = "bounded.weight", Bounds(min_count=2, steps_to_live=5, max_rows=3 * 256)
_CROWDED = np.flatnonzero(np.isin(bucket_of(np.arange(3000)), [3, 130, 250]))[:20]


def add_table(spec):
    spec.tables.add(name=NAME, dim=DIM, init_std=_STD, group=len(spec.groups))
    spec.groups.append(job_pb2.Group(optimizer="Adagrad", options=ADAGRAD))
    spec.tables.add().CopyFrom(spec.tables[0])
    spec.tables[1].name, spec.tables[1].dtype = BOUNDED, "float16"


def initial_runs():
    return [run for name in (NAME, BOUNDED) for run in Metadata(_SEED).runs(name, ALL_BUCKETS)]


def rows_for(records):
    """To be looked up. A record's id is its number, and the shared ids are negative."""
    ids = distinct(np.concatenate([records, -1 - records % SHARED]).astype(np.int64), False, 0)[0]
    return Rows(True, 0, ids, np.full((ids.size, DIM), np.nan, np.float32))


def bounded_rows_for(records):
    ids, places = distinct(_CROWDED[np.concatenate([records, records // 2]) % 20], False, 0)
    values = np.full((ids.size, DIM), np.nan, np.float32)
    return Rows(True, 1, ids, values, BOUNDS, np.bincount(places).astype(np.uint32))


def gradient(rows, share, weights):
    values = np.cos(rows.values + rows.values.sum() + weights.sum())
    values[:, 0] = share * (rows.ids >= 0)
    return rows._replace(values=values)


def holds(ids, values, counts):
    """Whether these rows have had each record as often as `counts` says."""
    first = np.empty_like(values)
    fill_unseen(ids, np.zeros(ids.size, bool), _SEED, _STD, first)
    moved = _MOVED[np.where(ids >= 0, counts[ids], 0)]
    return bool((np.abs(first[:, 0] - moved - values[:, 0]) < 1e-3).all())


def check_stored(saved, stored, counts, where):
    """Return the bytes of a checkpoint's rows and their state, which must agree with its ledger."""
    table, fields = saved.tables[NAME], [IDS, WEIGHT, "sum"]
    columns = zip(*map(table.column, fields), strict=True)
    chunks = [dict(zip(fields, values, strict=True)) for values in columns]
    expected = rows_for(np.flatnonzero(counts)).ids
    ids = [id for chunk in chunks for id in chunk[IDS]]
    assert sorted(ids) == sorted(expected), f"P1: {where} has the rows {sorted(map(int, ids))}"
    assert all(holds(c[IDS], c[WEIGHT], counts) for c in chunks), f"P1: {where} has wrong rows"
    assert table.metadata.steps == stored.ledger.steps, f"P1: {where} has a table of other steps"
    whole = b"".join(chunk[field].tobytes() for field in fields for chunk in chunks)
    return whole + _check_bounded(saved.tables[BOUNDED], stored, where)


def _check_bounded(table, stored, where):
    stamps = [stamp for chunk in table.column(STAMP) for stamp in chunk.tolist()]
    held = sum(size.rows for part in stored.parts for size in part.tables if size.name == BOUNDED)
    assert len(stamps) == held <= 9, f"P5: {where} has {len(stamps)} bounded rows of {held}"
    oldest = stored.ledger.steps - BOUNDS.steps_to_live
    assert all(oldest < stamp for stamp in stamps), f"P1: {where} has a row that is too old"
    counts = [np.sort(bucket) for bucket in table.metadata.counts]
    columns = [chunk for field in table.fields for chunk in table.column(field)]
    return b"".join(each.tobytes() for each in (*columns, *counts, table.metadata.evicted))
