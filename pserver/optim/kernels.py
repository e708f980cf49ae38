"""Optimizer updates of single rows, as torch.optim makes them for a sparse gradient."""

import numpy as np

from shoal.pserver.dense.kernels import KERNELS, Options
from shoal.pserver.optim.prefetch import AHEAD, prefetch_row
from shoal.tensors.row_kernels import f32, kernel
from shoal.tensors.rows import Ids, Values

_SGD, _ADAGRAD = KERNELS.index("SGD"), KERNELS.index("Adagrad")


@kernel
def update_rows(
    o: Options,
    step: int,
    divisor: float,
    gradients: Values,
    starts: Ids,
    weights: Values,
    first: Values,
    second: Values,
) -> None:
    """A row is at the same start in the weights and in each state. Their ends may cut it."""
    n, rule = f32(-divisor if o[2] else divisor), o[-1]
    if rule == _SGD:
        rate = f32(o[0])
    elif rule == _ADAGRAD:
        rate = f32(o[0] / (1 + (step - 1) * o[3]))
    else:
        rate = f32(o[0] * np.sqrt(1 - o[4] ** float(step)) / (1 - o[3] ** float(step)))
    new, new_square, eps = f32(1 - o[3]), f32(1 - o[4]), f32(o[4] if rule == _ADAGRAD else o[5])
    for row in range(starts.size):
        if row + AHEAD < starts.size:
            prefetch_row(weights, starts[row + AHEAD], gradients.shape[1])
            prefetch_row(first, starts[row + AHEAD], gradients.shape[1])
            prefetch_row(second, starts[row + AHEAD], gradients.shape[1])
        start = starts[row]
        low, high = max(0, start), min(weights.size, start + gradients.shape[1])
        if low >= high:
            continue
        g, p = gradients[row, low - start : high - start], weights[low:high]
        if rule == _SGD:
            for i in range(p.size):
                p[i] -= rate * (g[i] / n)
        elif rule == _ADAGRAD:
            total = first[low:high]
            for i in range(p.size):
                x = g[i] / n
                total[i] = square = total[i] + x * x
                p[i] -= rate * (x / (np.sqrt(square) + eps))
        else:
            m, v = first[low:high], second[low:high]
            for i in range(p.size):
                x = g[i] / n
                m[i] = mean = m[i] + (x - m[i]) * new
                v[i] = square = v[i] + (x * x - v[i]) * new_square
                p[i] -= rate * (mean / (np.sqrt(square) + eps))
