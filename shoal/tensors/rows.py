"""Some rows of a table or tensor, and which shard holds which rows of a table.

An id's key is a hash of it, and the key's top byte is its bucket. Each shard holds a range of buckets.
"""

from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

BUCKETS, BUCKET_SHIFT = 256, 56
MOST_COUNT, MOST_STEPS, MOST_MAX_ROWS = 2**15 - 1, 2**32 - 1, 2**48

Ids = NDArray[np.int64]
Values = NDArray[np.float32]
Sightings = NDArray[np.uint32]


class Bounds(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Which ids of a table have rows. Each is 0 if it is not set."""

    min_count: Annotated[int, msgspec.Meta(ge=0, le=MOST_COUNT)] = 0
    steps_to_live: Annotated[int, msgspec.Meta(ge=0, le=MOST_STEPS)] = 0
    max_rows: Annotated[int, msgspec.Meta(ge=0, le=MOST_MAX_ROWS)] = 0


UNBOUNDED = Bounds()


class Rows(NamedTuple):
    """Of a table or, if not `table`, of a dense tensor. In a lookup the values have no columns."""

    table: bool
    number: int
    ids: Ids
    values: Values
    bounds: Bounds = UNBOUNDED
    sightings: Sightings | None = None  # how often the batch has each id, if there is a min_count

    def cut(self, start: int, stop: int) -> "Rows":
        table, number, ids, values, bounds, sightings = self
        seen = None if sightings is None else sightings[start:stop]
        return Rows(table, number, ids[start:stop], values[start:stop], bounds, seen)


def buckets_of(slot: int, slots: int) -> range:
    return range(slot * BUCKETS // slots, (slot + 1) * BUCKETS // slots)
