"""A task's records, once they have been read."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shoal.data.records import Records


@dataclass(slots=True)
class Task:
    numbers: NDArray[np.int64]  # of its records
    records: Records
    spans: list[range]  # each batch's positions in those
    seeds: list[int] = field(default_factory=list)  # of each batch

    @classmethod
    def even(cls, numbers: NDArray[np.int64], records: Records, batch_size: int) -> "Task":
        starts = range(0, len(numbers), batch_size)
        return cls(
            numbers, records, [range(at, min(len(numbers), at + batch_size)) for at in starts]
        )
