"""Rows on a lane, and which shard holds which rows of a table.

An id's key is a hash of it, and the key's top byte is its bucket. Each shard holds a range of buckets.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.lane.headers import RowsHeader
from shoal.lane.payload import Codec, Fill

BUCKETS, BUCKET_SHIFT = 256, 56
MOST_ROW_BYTES = 1 << 33

Ids = NDArray[np.int64]
Values = NDArray[np.float32]


class Rows(NamedTuple):
    """Of a table or, if not `table`, of a dense tensor. In a lookup the values have no columns."""

    table: bool
    number: int
    ids: Ids
    values: Values

    def cut(self, start: int, stop: int) -> "Rows":
        return Rows(self.table, self.number, self.ids[start:stop], self.values[start:stop])


def buckets_of(slot: int, slots: int) -> range:
    return range(slot * BUCKETS // slots, (slot + 1) * BUCKETS // slots)


def raw(array: NDArray[Any]) -> memoryview:
    """The bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def headers(rows: Iterable[Rows]) -> tuple[RowsHeader, ...]:
    return tuple(RowsHeader(r.table, r.number, len(r.ids), r.values.shape[1]) for r in rows)


def payload(rows: Iterable[Rows], codec: Codec) -> Iterator[memoryview]:
    for each in rows:
        yield raw(each.ids)
        yield from codec.pack([raw(each.values)])


def read_rows(described: Iterable[RowsHeader], fill: Fill, codec: Codec) -> list[Rows]:
    rows = []
    for header in described:
        count, width = header.count, header.width
        if count * (8 + 4 * width) > MOST_ROW_BYTES:
            raise EOFError(f"a header claims {count} rows of {width}")
        ids, values = np.empty(count, np.int64), np.empty((count, width), np.float32)
        fill([raw(ids)])
        codec.unpack(fill, [raw(values)])
        rows.append(Rows(header.table, header.number, ids, values))
    return rows
