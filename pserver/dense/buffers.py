"""Merges what a step's batches have done to one of the model's buffers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.lane.headers import Merge


class Change(NamedTuple):
    merge: int
    values: NDArray[Any]  # the increase under Merge.INCREASE, and otherwise the new values


def merge(current: NDArray[Any], batches: Sequence[tuple[int, Change | None]]) -> None:
    """`batches` are the step's, in task order, each with its records."""
    changes = [change for _, change in batches if change]
    last = changes[-1]
    if last.merge == Merge.MEAN_OF_CHANGED:
        batches = [(records, change) for records, change in batches if change]
    if last.merge == Merge.INCREASE and current.dtype != bool:
        current += sum(change.values for change in changes)
    elif last.merge in (Merge.MEAN, Merge.MEAN_OF_CHANGED) and len(batches) > 1:
        terms = (n * (c.values if c else current).astype(np.float64) for n, c in batches if n)
        mean = sum(terms) / sum(records for records, _ in batches)
        current[:] = mean if current.dtype.kind == "f" else np.rint(mean)
    else:
        current[:] = changes[0 if last.merge == Merge.FIRST else -1].values
