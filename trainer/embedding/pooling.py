"""Sums the rows of each bag, and shares out the sums' gradient among the rows."""

from typing import NamedTuple

import numpy as np

from shoal.tensors.row_kernels import f32, kernel
from shoal.tensors.rows import Ids, Values


class Bags(NamedTuple):
    places: Ids  # of each id among the distinct ones
    ends: Ids  # 0, and then where each bag ends in `places`
    mean: bool


@kernel
def pool(rows: Values, places: Ids, ends: Ids, mean: bool, out: Values) -> None:
    """A place beyond `rows` is padding."""
    for bag in range(ends.size - 1):
        total, count = out[bag], 0
        for column in range(total.size):
            total[column] = 0
        for i in range(ends[bag], ends[bag + 1]):
            if places[i] < len(rows):
                row, count = rows[places[i]], count + 1
                for column in range(total.size):
                    total[column] += row[column]
        if mean and count:
            for column in range(total.size):
                total[column] /= f32(count)


@kernel
def scatter(gradient: Values, places: Ids, ends: Ids, mean: bool, rows: int) -> Values:
    out = np.zeros((rows, gradient.shape[1]), np.float32)
    for bag in range(ends.size - 1):
        source, count = gradient[bag], 0
        for i in range(ends[bag], ends[bag + 1] if mean else 0):
            count += places[i] < rows
        share = f32(1 / max(1, count))
        for i in range(ends[bag], ends[bag + 1]):
            if places[i] < rows:
                total = out[places[i]]
                for column in range(total.size):
                    total[column] += share * source[column]
    return out
