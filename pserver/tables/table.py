"""A shard's rows of one table. Each is its id, its weights and its optimizer state, side by side."""

from collections.abc import Callable

import numpy as np

from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables import IDS, Layer, Segment, spans
from shoal.proto import job_pb2
from shoal.pserver.optim.kernels import padded, row_kernel
from shoal.pserver.optim.prefetch import AHEAD, prefetch_row
from shoal.pserver.tables.index import Growing, Index
from shoal.pserver.tables.marks import Marks
from shoal.tensors import row_kernels
from shoal.tensors.row_kernels import kernel
from shoal.tensors.rows import Ids, Rows, Values
from shoal.update_rules.registry import rule_of, state_names
from shoal.update_rules.rule import Options

_ID_WORDS = 2


class ShardTable:
    def __init__(self, spec: job_pb2.Spec, described: job_pb2.Table, buckets: range) -> None:
        self.described, self._buckets, self._dim = described, buckets, described.dim
        self._spec, self._fields = spec, [WEIGHT, *state_names(spec, described)]
        self._first_state = 0.0
        if described.HasField("group"):
            self._rule = rule = rule_of(group := spec.groups[described.group])
            self._first_state = group.options[rule.first_state] if rule.first_state else 0.0
        words = _ID_WORDS + self._dim * len(self._fields)
        self.stride = words + words % 2  # so that ids are aligned
        self._index, self._memory, self.marks = Index(), Growing(np.float32), Marks()
        self.steps = self.seed = 0
        self.on_overwrite: Callable[[Ids], None] | None = None  # of rows that a snapshot needs

    @property
    def rows(self) -> int:
        return self._index.rows

    @property
    def nbytes(self) -> int:
        return (4 * self.stride + 1) * self.rows + self._index.nbytes

    def size(self) -> job_pb2.TableSize:
        return job_pb2.TableSize(name=self.described.name, rows=self.rows, bytes=self.nbytes)

    def empty_like(self) -> "ShardTable":
        return ShardTable(self._spec, self.described, self._buckets)

    def load(self, layer: Layer, *, delta: bool, on_growth: Callable[[], None]) -> None:
        whole = layer.span()
        for span in spans(whole.start, whole.stop, self._dim):
            rows = self.put(layer.read([IDS, *self._fields], span), new=not delta)
            if delta:
                self.marks.note_in_delta(rows)
            on_growth()

    def put(self, segment: Segment, *, new: bool) -> Ids:
        """Set some rows, whose ids may be known to be `new`."""
        ids, first = segment[IDS], self.rows
        rows = self._add(np.ascontiguousarray(ids)) if new else self._find_or_add(ids)[0]
        columns = self.columns(self._matrix())
        for field in self._fields:
            columns[field][slice(first, None) if new else rows] = segment.get(
                field, self._first_state
            )
        return rows

    def ids_of(self, rows: Ids) -> Ids:
        return self._ids()[rows]

    def read_whole(self, rows: Ids, out: Values) -> None:
        """With their ids and state, as `columns` takes them."""
        _read(self._memory.view(), self.stride, rows, rows, 0, 0.0, out)

    def columns(self, whole_rows: Values) -> Segment:
        starts = range(_ID_WORDS, self.stride, self._dim)
        fields = zip(self._fields, starts, strict=False)
        values = {field: whole_rows[:, start : start + self._dim] for field, start in fields}
        return {IDS: whole_rows.view(np.int64)[:, 0], **values}

    def fits(self, rows: Rows) -> bool:
        if not self.described.HasField("group") or rows.values.shape[1] != self._dim:
            return False
        counts = row_kernels.bucket_counts(rows.ids)
        ours = counts[self._buckets.start : self._buckets.stop].sum() == len(rows.ids)
        return bool(ours) and not row_kernels.repeats(rows.ids)

    def look_up(self, ids: Ids) -> Values:
        out, rows = np.empty((len(ids), self._dim), np.float32), self.find(ids)
        _read(self._words(), self.stride, rows, ids, self.seed, self.described.init_std, out)
        return out

    def update(self, gradient: Rows, divisor: float, options: Options) -> None:
        ids, dim, stride = gradient.ids, self._dim, self.stride
        rows, unseen = self._find_or_add(ids)
        if unseen.size:
            std, state = self.described.init_std, self._first_state
            _create(self._words(), stride, rows[unseen], ids[unseen], self.seed, std, dim, state)
        if (unwritten := self.marks.note_changing(rows)).size and self.on_overwrite:
            self.on_overwrite(unwritten)
        self.steps += 1
        weights, *fields = (self._words()[n * dim :] for n in range(len(self._fields)))
        o, update = options[self.described.group], row_kernel(self._rule)
        update(o, self.steps, divisor, gradient.values, rows * stride, weights, padded(fields))

    def find(self, ids: Ids) -> Ids:
        return self._index.find(ids, self._ids())

    def _find_or_add(self, ids: Ids) -> tuple[Ids, Ids]:
        """The rows, and the positions of the new ones."""
        rows = self.find(ids)
        if (unseen := np.flatnonzero(rows < 0)).size:
            rows[unseen] = self._add(ids[unseen])
        return rows, unseen

    def _add(self, ids: Ids) -> Ids:
        self._memory.reserve((self.rows + len(ids)) * self.stride)
        self.marks.grow(self.rows + len(ids))
        return self._index.add(ids, self._ids())

    def _ids(self) -> Ids:
        return self._memory.view().view(np.int64)[:: self.stride // 2]

    def _words(self) -> Values:
        return self._memory.view()[_ID_WORDS:]

    def _matrix(self) -> Values:
        return self._memory.view()[: self.rows * self.stride].reshape(-1, self.stride)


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
