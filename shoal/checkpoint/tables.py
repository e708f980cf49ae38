"""A checkpoint's tables. Their rows are in order of key, and are read a chunk at a time or mapped."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.parts import WEIGHT, Parts
from shoal.checkpoint.tensor_file import Chunked, Stored
from shoal.data.permutation import scramble
from shoal.proto import job_pb2
from shoal.tensors.rows import BUCKET_SHIFT, BUCKETS, Ids

IDS, SEED = "ids", "seed"
_CHUNK_BYTES = 4 << 20

# Some consecutive rows: their ids, weights and optimizer state, by field.
Segment = dict[str, NDArray[Any]]


def keys(ids: Ids) -> NDArray[np.uint64]:
    return scramble(ids.view(np.uint64), 0)


def spans(start: int, stop: int, dim: int) -> Iterator[slice]:
    """Rows in chunks."""
    step = max(1, _CHUNK_BYTES // (8 + 4 * dim))
    return (slice(at, min(stop, at + step)) for at in range(start, stop, step))


def rows_of(
    count: int, dim: int, field: str, chunks: Callable[[str], Iterator[NDArray[Any]]]
) -> Chunked:
    dtype, shape = ("int64", (count,)) if field == IDS else ("float32", (count, dim))
    return Chunked(dtype, shape, partial(chunks, field))


def sibling(name: str, field: str) -> str:
    """A table is named by its weight. In a state_dict its other fields are beside that."""
    return name.removesuffix(WEIGHT) + field


class StoredTable:
    def __init__(self, parts: Parts, table: job_pb2.Table) -> None:
        self.dim, self.steps = table.dim, parts.steps(table.name)
        self._segments = parts.segments(table.name)
        self.seed = int(self._segments[0][SEED].rows(slice(0, 1))[0])
        self.rows = sum(segment[IDS].shape[0] for segment in self._segments)

    def chunks(self, fields: list[str], buckets: range = range(BUCKETS)) -> Iterator[Segment]:
        """State that was not stored is left out."""
        for segment in self._segments:
            start, stop = (_first_row(segment[IDS], end) for end in (buckets.start, buckets.stop))
            for span in spans(start, stop, self.dim):
                yield {field: segment[field].rows(span) for field in fields if field in segment}

    def column(self, field: str) -> Iterator[NDArray[Any]]:
        return (chunk[field] for chunk in self.chunks([field]))

    def mapped(self) -> list[Segment]:
        """These stay readable when the checkpoint is pruned."""
        return [
            {field: stored.mapped() for field, stored in segment.items()}
            for segment in self._segments
            if segment[IDS].shape[0]
        ]


def _first_row(ids: Stored, bucket: int) -> int:
    def bucket_at(row: int) -> int:
        return int(keys(ids.rows(slice(row, row + 1)))[0]) >> BUCKET_SHIFT

    return bisect_left(range(ids.shape[0]), bucket, key=bucket_at)
