"""A shard's rows of one table. Each is its id, its weights and its optimizer state, side by side."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.parts import STEP, WEIGHT, Run
from shoal.checkpoint.tables import IDS, SEED, StoredTable, keys, rows_of, spans
from shoal.proto import job_pb2
from shoal.pserver.optim.kernels import padded, row_kernel
from shoal.pserver.optim.prefetch import AHEAD, prefetch_row
from shoal.pserver.tables.index import Growing, Index
from shoal.tensors import row_kernels
from shoal.tensors.row_kernels import kernel
from shoal.tensors.rows import Ids, Rows, Values
from shoal.update_rules.registry import rule_of, state_names
from shoal.update_rules.rule import Options

_ID_WORDS = 2


class ShardTable:
    def __init__(self, spec: job_pb2.Spec, described: job_pb2.Table, buckets: range) -> None:
        self.described, self._buckets, self._dim = described, buckets, described.dim
        self._fields = [WEIGHT, *state_names(spec, described)]
        self._first_state = 0.0
        if described.HasField("group"):
            self._rule = rule = rule_of(group := spec.groups[described.group])
            self._first_state = group.options[rule.first_state] if rule.first_state else 0.0
        words = _ID_WORDS + self._dim * len(self._fields)
        self._stride = words + words % 2  # so that ids are aligned
        self._index, self._memory = Index(), Growing(np.float32)
        self._steps = self._seed = 0

    @property
    def rows(self) -> int:
        return self._index.rows

    def size(self) -> job_pb2.TableSize:
        size = 4 * self._stride * self.rows + self._index.nbytes
        return job_pb2.TableSize(name=self.described.name, rows=self.rows, bytes=size)

    def load(self, stored: StoredTable, on_growth: Callable[[], None]) -> None:
        self._steps, self._seed = stored.steps, stored.seed
        for chunk in stored.chunks([IDS, *self._fields], self._buckets):
            first = self.rows
            self._add(chunk[IDS])
            for field in self._fields:
                self._field(field)[first:] = chunk.get(field, self._first_state)
            on_growth()

    def fits(self, rows: Rows) -> bool:
        if not self.described.HasField("group") or rows.values.shape[1] != self._dim:
            return False
        counts = row_kernels.bucket_counts(rows.ids)
        ours = counts[self._buckets.start : self._buckets.stop].sum() == len(rows.ids)
        return bool(ours) and not row_kernels.repeats(rows.ids)

    def look_up(self, ids: Ids) -> Values:
        out, rows = np.empty((len(ids), self._dim), np.float32), self._find(ids)
        _read(self._words(), self._stride, rows, ids, self._seed, self.described.init_std, out)
        return out

    def update(self, gradient: Rows, divisor: float, options: Options) -> None:
        ids, dim, stride = gradient.ids, self._dim, self._stride
        rows = self._find(ids)
        if (unseen := np.flatnonzero(rows < 0)).size:
            rows[unseen] = new = self._add(ids[unseen])
            std, state = self.described.init_std, self._first_state
            _create(self._words(), stride, new, ids[unseen], self._seed, std, dim, state)
        self._steps += 1
        weights, *fields = (self._words()[n * dim :] for n in range(len(self._fields)))
        o, update = options[self.described.group], row_kernel(self._rule)
        update(o, self._steps, divisor, gradient.values, rows * stride, weights, padded(fields))

    def runs(self) -> Iterator[Run]:
        """The table must not change until they have been written."""
        if not self._buckets:
            return
        name, start = self.described.name, self._buckets.start
        chunks = partial(self._chunks, cache(self._order))
        yield Run(name, STEP, start, np.array([self._steps]))
        yield Run(name, SEED, start, np.array([self._seed]))
        for field in (IDS, *self._fields):
            yield Run(name, field, start, rows_of(self.rows, self._dim, field, chunks))

    def _order(self) -> list[NDArray[np.uint32]]:
        """Each bucket's rows, in order of key."""
        buckets = map(self._index.rows_of, self._buckets)
        return [rows[np.argsort(keys(self._ids()[rows]))] for rows in buckets]

    def _chunks(
        self, order: Callable[[], list[NDArray[np.uint32]]], field: str
    ) -> Iterator[NDArray[Any]]:
        for rows in order():
            for span in spans(0, len(rows), self._dim):
                yield (self._ids() if field == IDS else self._field(field))[rows[span]]

    def _find(self, ids: Ids) -> Ids:
        return self._index.find(ids, self._ids())

    def _add(self, ids: Ids) -> Ids:
        self._memory.reserve((self.rows + len(ids)) * self._stride)
        return self._index.add(ids, self._ids())

    def _ids(self) -> Ids:
        return self._memory.view().view(np.int64)[:: self._stride // 2]

    def _words(self) -> Values:
        return self._memory.view()[_ID_WORDS:]

    def _field(self, field: str) -> Values:
        start = _ID_WORDS + self._fields.index(field) * self._dim
        matrix = self._memory.view()[: self.rows * self._stride].reshape(-1, self._stride)
        return matrix[:, start : start + self._dim]


@kernel
def _read(
    words: Values, stride: int, rows: Ids, ids: Ids, seed: int, std: float, out: Values
) -> None:
    for i in range(rows.size):
        if i + AHEAD < rows.size:
            prefetch_row(words, rows[i + AHEAD] * stride, out.shape[1])
        target = out[i]
        if rows[i] < 0:
            row_kernels.first_values(ids[i], seed, std, target)
        else:
            source = words[rows[i] * stride :]
            for column in range(target.size):
                target[column] = source[column]


@kernel
def _create(
    words: Values, stride: int, rows: Ids, ids: Ids, seed: int, std: float, dim: int, state: float
) -> None:
    for i in range(rows.size):
        start = rows[i] * stride
        row_kernels.first_values(ids[i], seed, std, words[start : start + dim])
        for at in range(start + dim, start + stride - _ID_WORDS):
            words[at] = state
