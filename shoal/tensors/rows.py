"""Some rows of a table or tensor, and which shard holds which rows of a table.

An id's key is a hash of it, and the key's top byte is its bucket. Each shard holds a range of buckets.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BUCKETS, BUCKET_SHIFT = 256, 56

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
