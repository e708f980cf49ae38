"""An embedding table whose rows show every mistake.

Each record has a row, whose first column counts it. Batches also share a few rows, and Adagrad moves
the other columns by a gradient that depends on the weights and on all the rows that were looked up.
"""

import numpy as np

from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables import IDS, counters
from shoal.proto import job_pb2
from shoal.tensors.row_kernels import distinct, fill_unseen
from shoal.tensors.rows import Rows

NAME, DIM, SHARED = "table.weight", 3, 4
_SEED, _STD = 5, 0.1
ADAGRAD = {"lr": 1, "weight_decay": 0, "maximize": 0, "lr_decay": 0, "eps": 1e-10}
ADAGRAD["initial_accumulator_value"] = 0
# How far a column has moved after n gradients of 1. It is right only if Adagrad's state is too.
_MOVED = np.concatenate(([0], np.cumsum(np.arange(1, 100) ** -0.5)))


def add_table(spec):
    spec.tables.add(name=NAME, dim=DIM, init_std=_STD, group=len(spec.groups))
    spec.groups.append(job_pb2.Group(optimizer="Adagrad", options=ADAGRAD))


def initial_runs():
    return counters(NAME, 0, 0, _SEED)


def rows_for(records):
    """To be looked up. A record's id is its number, and the shared ids are negative."""
    ids = distinct(np.concatenate([records, -1 - records % SHARED]).astype(np.int64), False, 0)[0]
    return Rows(True, 0, ids, np.full((ids.size, DIM), np.nan, np.float32))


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
    columns = zip(*map(table.layers.column, fields), strict=True)
    chunks = [dict(zip(fields, values, strict=True)) for values in columns]
    expected = rows_for(np.flatnonzero(counts)).ids
    ids = [id for chunk in chunks for id in chunk[IDS]]
    assert sorted(ids) == sorted(expected), f"P1: {where} has the rows {sorted(map(int, ids))}"
    assert all(holds(c[IDS], c[WEIGHT], counts) for c in chunks), f"P1: {where} has wrong rows"
    assert table.steps == stored.ledger.steps, f"P1: {where} has a table of {table.steps} steps"
    return b"".join(chunk[field].tobytes() for field in fields for chunk in chunks)
