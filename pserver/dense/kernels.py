"""The loops over a shard's pieces that are no optimizer's."""

import numpy as np
from numpy.typing import NDArray

from shoal.pserver.optim.kernels import GROUP, HOME, LANE, LENGTH, TENSOR, Ints, Mask, words
from shoal.tensors.row_kernels import kernel
from shoal.update_rules.arithmetic import lerp
from shoal.update_rules.rule import Floats, f32


@kernel
def accumulate(
    places: Ints, present: Mask, gradients: Floats, weight: float, begun: Mask, total: Floats
) -> None:
    """total += weight * gradients, where a tensor that has not `begun` counts as zero."""
    for piece in places:
        tensor = piece[TENSOR]
        if present[tensor] and piece[GROUP] >= 0:
            g = words(gradients, piece[LANE], piece[LENGTH])
            out = words(total, piece[LANE], piece[LENGTH])
            if begun[tensor]:
                for i in range(g.size):
                    out[i] += f32(weight) * g[i]
            else:
                for i in range(g.size):
                    out[i] = f32(weight) * g[i]
            begun[tensor] = 1


@kernel
def refresh(
    places: Ints, steps: Ints, seen: Ints, weights: Floats, out: Floats, sent: Mask
) -> None:
    """Copy the pieces that have changed since a lane last saw them, and mark them in `sent`."""
    for number in range(len(places)):
        piece = places[number]
        if seen[number] != steps[number]:
            sent[piece[TENSOR]] = 1
            seen[number] = steps[number]
            source = words(weights, piece[HOME], piece[LENGTH])
            target = words(out, piece[LANE], piece[LENGTH])
            for i in range(source.size):
                target[i] = source[i]


@kernel
def squares(values: Floats, block: int) -> NDArray[np.float64]:
    """The sum of each block's."""
    sums = np.zeros(-(-values.size // block))
    for number in range(sums.size):
        total = 0.0
        for value in values[number * block : (number + 1) * block]:
            total += np.float64(value) ** 2
        sums[number] = total
    return sums


@kernel
def add_to(total: NDArray[np.float64], values: Floats) -> None:
    for i in range(values.size):
        total[i] += values[i]


@kernel
def move_toward(average: Floats, values: Floats, weight: float) -> None:
    for i in range(values.size):
        average[i] = lerp(average[i], values[i], f32(weight))
