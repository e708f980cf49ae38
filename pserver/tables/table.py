"""A shard's rows of one table. Each has its id, stamp, weights and optimizer state side by side."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shoal.checkpoint.parts import WEIGHT, Run
from shoal.checkpoint.tables.fields import IDS, STAMP, Segment, fields_of
from shoal.checkpoint.tables.layers import Layer, spans
from shoal.checkpoint.tables.metadata import Metadata
from shoal.errors import ShoalError
from shoal.proto import job_pb2
from shoal.pserver.optim.kernels import padded, row_kernel
from shoal.pserver.tables.counts import Counts
from shoal.pserver.tables.eviction import Eviction
from shoal.pserver.tables.marks import Marks
from shoal.pserver.tables.store import ID_WORDS, MOST_ROWS, RowStore
from shoal.tensors import floats16, row_kernels
from shoal.tensors.blocks import numpy_dtype
from shoal.tensors.row_kernels import lean_kernel
from shoal.tensors.rows import BUCKETS, MOST_STEPS, Bounds, Ids, Rows, Values
from shoal.update_rules.registry import rule_of
from shoal.update_rules.rule import Options


class ShardTable:
    def __init__(
        self, spec: job_pb2.Spec, described: job_pb2.Table, buckets: range, metadata: Metadata
    ) -> None:
        self.name, self.dim, self._std = described.name, described.dim, described.init_std
        self._buckets, self.fields = buckets, fields_of(described, spec.groups)
        self._group = described.group if described.HasField("group") else None
        self._rule = None if self._group is None else rule_of(spec.groups[self._group])
        self._dtype, self._words, end = self.fields[WEIGHT].dtype, dict[str, range](), 0
        for name, field in self.fields.items():
            size = math.prod(field.shape) * numpy_dtype(field.dtype).itemsize
            self._words[name] = range(end, end := end - (-size // 4))
        self._state = list(self._words.values())[3:]
        self._first_state = list(self.fields.values())[-1].first
        self.store, self.marks = RowStore(end), Marks()
        self._metadata, self._eviction = replace(metadata, counts=()), Eviction(self.store)
        self.counts = Counts(metadata.counts, buckets)
        self.on_overwrite: Callable[[Ids], None] | None = None  # of rows that a snapshot needs

    @property
    def nbytes(self) -> int:
        return self.store.nbytes + self.store.end + self.counts.nbytes

    def size(self) -> job_pb2.TableSize:
        evicted = self._metadata.evicted[self._buckets.start : self._buckets.stop].sum()
        return job_pb2.TableSize(
            name=self.name,
            rows=self.store.rows,
            bytes=self.nbytes,
            evicted=evicted,
            held_back=self.counts.size,
        )

    def load(self, layer: Layer, *, delta: bool, on_growth: Callable[[], None]) -> None:
        whole, metadata = layer.span(), self._metadata
        for span in spans(whole.start, whole.stop, self.dim):
            segment = {name: layer.read(name, field, span) for name, field in self.fields.items()}
            if metadata.evicted.any():
                alive = metadata.are_alive(segment[IDS], segment[STAMP])
                segment = {name: values[alive] for name, values in segment.items()}
            self._put(segment, delta=delta)
            on_growth()

    def runs(self) -> Iterator[Run]:
        """What a checkpoint's part has of it."""
        counts = self.counts.by_bucket() if self.counts.size else ()
        return replace(self._metadata, counts=counts).runs(self.name, self._buckets)

    def columns(self, whole_rows: Values) -> Segment:
        """Views of each field."""
        columns = {}
        for name, field in self.fields.items():
            words = whole_rows[:, self._words[name].start : self._words[name].stop]
            values = words.view(numpy_dtype(field.dtype))
            columns[name] = values[:, : self.dim] if field.shape else values[:, 0]
        return columns

    def fits(self, rows: Rows) -> bool:
        if not self._rule or rows.values.shape[1] != self.dim:
            return False
        return row_kernels.are_distinct_within(rows.ids, self._buckets.start, self._buckets.stop)

    def look_up(self, ids: Ids) -> Values:
        return self._weights(self.store.find(ids), ids)

    def update(self, gradient: Rows, divisor: float, options: Options) -> None:
        """Raises ShoalError if the table cannot hold the result."""
        metadata, store, rule = self._metadata, self.store, self._rule
        assert rule
        metadata.steps, metadata.clock = metadata.steps + 1, metadata.clock + 1
        ids, values, rows = self._admitted(gradient)
        weights = self._weights(rows, ids)
        if (new := (rows < 0).nonzero()[0]).size:
            rows[new] = added = self._add(ids[new])
            store.matrix()[added, ID_WORDS:] = self._first_state
        self._note_changing(rows)
        state = padded([store.words[words.start :] for words in self._state])
        row_kernel(rule)(
            *(options[self._group], metadata.steps, divisor, values),
            *(weights.reshape(-1), np.arange(0, weights.size, self.dim)),
            *(state, rows * store.stride, 1 if rule.row_wise else self.dim),
        )
        stored, first = self._rounded(weights, ids), self._words[WEIGHT].start
        _write(store.words, store.stride, rows, first, stored, metadata.clock)
        if gradient.bounds.steps_to_live or gradient.bounds.max_rows:
            self._evict(gradient.bounds)

    def _admitted(self, gradient: Rows) -> tuple[Ids, Values, Ids]:
        """The ids, gradients and rows of those that have a row or have now earned one."""
        _, _, ids, values, bounds, sightings = gradient
        rows = self.store.find(ids)
        if sightings is None:
            self.counts = Counts() if self.counts.nbytes else self.counts
            return ids, values, rows
        unseen = ~(taken := rows >= 0)
        taken[unseen] = self.counts.admit(ids[unseen], sightings[unseen], bounds.min_count)
        if bounds.steps_to_live and not self._metadata.clock % bounds.steps_to_live:
            self.counts.turn(-1)
        elif bounds.max_rows:
            self.counts.turn(_shares(bounds.max_rows))
        return ids[taken], values.compress(taken, 0), rows[taken]

    def _weights(self, rows: Ids, ids: Ids) -> Values:
        words = np.empty((len(rows), len(self._words[WEIGHT])), np.float32)
        self.store.read(rows, self._words[WEIGHT].start, words)
        if self._dtype != "float32":
            stored = words.view(numpy_dtype(self._dtype))[:, : self.dim]
            words = floats16.widened(np.ascontiguousarray(stored))
        row_kernels.fill_unseen(ids, rows >= 0, self._metadata.seed, self._std, words)
        return words

    def _rounded(self, weights: Values, ids: Ids) -> Values:
        """As the words to store."""
        if self._dtype == "float32":
            return weights
        if not floats16.fit_in(weights, self._dtype):
            raise ShoalError(
                f"A weight of the table {self.name!r} has grown beyond {self._dtype}, whose largest "
                f"value is {floats16.LARGEST[self._dtype]:g}. Lower its learning rate, or start a new "
                "job with a wider dtype."
            )
        floats16.round_randomly(weights, ids, self._metadata.clock, self._dtype == "bfloat16")
        words = np.empty((len(ids), len(self._words[WEIGHT])), np.float32)
        words.view(numpy_dtype(self._dtype))[:, : self.dim] = floats16.narrowed(
            weights, self._dtype
        )
        return words

    def _evict(self, bounds: Bounds) -> None:
        if (clock := self._metadata.clock) > MOST_STEPS:
            raise ShoalError(
                f"The table {self.name!r} has had {MOST_STEPS:,} steps, and cannot tell its rows' ages "
                "beyond that. Start a new job from the file that `shoal export` writes."
            )
        expired = clock - bounds.steps_to_live if bounds.steps_to_live else -1
        rows = self._eviction.evict(self._metadata, _shares(bounds.max_rows), expired)
        if rows.size:
            self._note_changing(rows)
            self.marks.note_free(rows)
            self.store.release(rows)

    def _note_changing(self, rows: Ids) -> None:
        if (unwritten := self.marks.note_changing(rows)).size and self.on_overwrite:
            self.on_overwrite(unwritten)

    def _put(self, segment: Segment, *, delta: bool) -> None:
        """While loading, when no row is free."""
        ids, rows = segment[IDS], slice(self.store.end, None)
        if delta:
            found = self.store.find(ids)
            found[found < 0] = self._add(ids[found < 0])
            self.marks.note_in_delta(found)
        else:
            self._add(ids)
        for name, column in self.columns(self.store.matrix()).items():
            column[found if delta else rows] = segment[name]

    def _add(self, ids: Ids) -> Ids:
        rows = self.store.add(ids)
        self.marks.grow(self.store.end)
        return rows


@lru_cache(maxsize=256)
def _shares(max_rows: int) -> Ids:
    """The most rows of each bucket."""
    return np.diff(np.arange(BUCKETS + 1) * (max_rows or BUCKETS * MOST_ROWS) // BUCKETS)


@lean_kernel
def _write(words: Values, stride: int, rows: Ids, first: int, weights: Values, clock: int) -> None:
    stamps = words.view(np.uint32)[ID_WORDS:]
    for i in range(rows.size):
        stamps[rows[i] * stride] = clock
        source, target = weights[i], words[rows[i] * stride + first :]
        for column in range(source.size):
            target[column] = source[column]
