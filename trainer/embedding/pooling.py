"""Sums the rows of each bag, and shares out the sums' gradient among the rows."""

from typing import NamedTuple

import numpy as np

from shoal.tensors.prefetch import AHEAD, prefetch_row
from shoal.tensors.row_kernels import f32, kernel, lean_kernel
from shoal.tensors.rows import Ids, Values


class Bags(NamedTuple):
    places: Ids  # of each id among the distinct ones
    ends: Ids  # 0, and then where each bag ends in `places`
    mean: bool


@lean_kernel
def pool(rows: Values, places: Ids, ends: Ids, mean: bool, out: Values) -> None:
    """A place beyond `rows` is padding."""
    for bag in range(ends.size - 1):
        out[bag], count = 0, 0
        for i in range(ends[bag], ends[bag + 1]):
            place, later = places[i], places[min(i + 2 * AHEAD, places.size - 1)]
            prefetch_row(rows[0], later * out.shape[1], out.shape[1])
            if place < rows.shape[0]:
                count += 1
                for column in range(out.shape[1]):
                    out[bag, column] += rows[place, column]
        if mean and count:
            for column in range(out.shape[1]):
                out[bag, column] /= f32(count)


@kernel
def scatter(gradient: Values, places: Ids, ends: Ids, mean: bool, rows: int) -> Values:
    out = np.zeros((rows, gradient.shape[1]), np.float32)
    for bag in range(ends.size - 1):
        count = 0
        for i in range(ends[bag], ends[bag + 1] if mean else 0):
            count += places[i] < rows
        share = f32(1 / count) if count else f32(1)
        for i in range(ends[bag], ends[bag + 1]):
            place = places[i]
            if place < rows:
                for column in range(out.shape[1]):
                    out[place, column] += share * gradient[bag, column]
    return out
