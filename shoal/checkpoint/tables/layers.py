"""Reads a table from layers of rows, which overrule each other."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.formats.tensor_file import Stored
from shoal.checkpoint.parts import WEIGHT, Run
from shoal.checkpoint.tables.fields import IDS, STAMP, Field, Segment, bucket_of, keys
from shoal.checkpoint.tables.metadata import Metadata
from shoal.tensors.rows import BUCKETS

ALL_BUCKETS = range(BUCKETS)
_CHUNK_BYTES = 4 << 20


def spans(start: int, stop: int, dim: int) -> Iterator[slice]:
    """Rows in chunks."""
    step = max(1, _CHUNK_BYTES // (8 + 4 * dim))
    return (slice(at, min(stop, at + step)) for at in range(start, stop, step))


def cut(buckets: range, pieces: int) -> list[range]:
    pieces = min(len(buckets), max(1, pieces))
    ends = [buckets.start + len(buckets) * piece // pieces for piece in range(1, pieces + 1)]
    return [range(start, stop) for start, stop in pairwise([buckets.start, *ends])]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


class Layer:
    """Rows of one table in order of key. Only those of `buckets` count."""

    def __init__(
        self, stored: Mapping[str, NDArray[Any] | Stored], buckets: range = ALL_BUCKETS
    ) -> None:
        self._stored, self._buckets = stored, buckets

    def span(self, buckets: range = ALL_BUCKETS) -> slice:
        own = overlap(self._buckets, buckets)
        return slice(self._starts[own.start], self._starts[own.stop]) if own else slice(0, 0)

    def read(self, name: str, field: Field, span: slice) -> NDArray[Any]:
        if name in self._stored:
            return self._stored[name][span]
        return np.full((span.stop - span.start, *field.shape), field.first, field.dtype)

    def mapped(self) -> Segment:
        """It stays readable when the checkpoint is pruned."""
        stored = self._stored.items()
        return {n: (s.mapped() if isinstance(s, Stored) else s)[self.span()] for n, s in stored}

    @cached_property
    def _starts(self) -> list[int]:
        ids, counts = self._stored[IDS], np.zeros(BUCKETS, np.int64)
        for span in spans(0, ids.shape[0], 30):
            counts += np.bincount(bucket_of(ids[span]), minlength=BUCKETS)
        return [0, *counts.cumsum().tolist()]


class Layers(NamedTuple):
    """A table. Where several layers have an id, the first counts."""

    all: Sequence[Layer]
    fields: Mapping[str, Field]
    metadata: Metadata

    def count(self, buckets: range = ALL_BUCKETS) -> int:
        return sum(map(len, self.column(IDS, buckets)))

    def column(self, name: str, buckets: range = ALL_BUCKETS) -> Iterator[NDArray[Any]]:
        """In order of key, and in chunks of whole buckets."""
        rows = sum(span.stop - span.start for _, span in self._spans(buckets))
        size, evicts = 8 + 4 * self.fields[WEIGHT].shape[0], self.metadata.evicted.any()
        for some in cut(buckets, rows * size // _CHUNK_BYTES):
            if not (found := self._spans(some)):
                continue
            values = self._read(name, found)
            if len(found) > 1 or evicts:
                hashed = keys(ids := values if name == IDS else self._read(IDS, found))
                hashed = hashed[order := np.argsort(hashed, kind="stable")]
                order = order[np.concatenate(([True], hashed[1:] != hashed[:-1]))]
                if evicts:
                    order = order[self.metadata.are_alive(ids, self._read(STAMP, found))[order]]
                values = values.take(order, axis=0)
            yield values

    def runs(self, table: str, buckets: range) -> list[Run]:
        count, column = self.count(buckets), partial(self.column, buckets=buckets)
        return [
            Run(table, name, buckets.start, field.chunked(count, partial(column, name)))
            for name, field in self.fields.items()
        ]

    def _read(self, name: str, found: Sequence[tuple[Layer, slice]]) -> NDArray[Any]:
        each = [layer.read(name, self.fields[name], span) for layer, span in found]
        return each[0] if len(each) == 1 else np.concatenate(each)

    def _spans(self, buckets: range) -> list[tuple[Layer, slice]]:
        found = ((layer, layer.span(buckets)) for layer in self.all)
        return [(layer, span) for layer, span in found if span.start < span.stop]
