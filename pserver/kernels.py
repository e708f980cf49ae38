"""Optimizer updates, in torch.optim's order of operations.

There is no fast-math, so an element's bits do not depend on where its block starts. Memory is passed
over once: a tile stays in the first-level cache while a few short loops, which vectorize, work on it.
"""

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Mask = NDArray[np.uint8]
Options = NDArray[np.float64]

# A table has a row for each piece. Places and lengths count 4-byte words.
TENSOR, GROUP, LANE, HOME, LENGTH, STATE = range(6)
COLUMNS = STATE + 3
# A row of options is those of cluster.spec.RULES, and last the rule's position in this list.
KERNELS = ("SGD", "Adam", "Adagrad", "RMSprop")
OPTION_COLUMNS = 9

_TILE = 512
f32 = np.float32
_inline = numba.njit(error_model="numpy", inline="always")
_kernel = numba.njit(error_model="numpy", nogil=True, cache=True)


@_inline
def _lerp(average: Floats, value: Floats, weight: float) -> None:
    if weight < 0.5:
        near = f32(weight)
        for i in range(average.size):
            average[i] += near * (value[i] - average[i])
    else:
        far = f32(1) - f32(weight)
        for i in range(average.size):
            average[i] = value[i] - far * (value[i] - average[i])


@_inline
def _average_squares(average: Floats, g: Floats, decay: float) -> None:
    old, new = f32(decay), f32(1 - decay)
    for i in range(g.size):
        average[i] = average[i] * old + new * g[i] * g[i]


@_inline
def _sgd(p: Floats, g: Floats, velocity: Floats, o: Options, step: int) -> None:
    rate, momentum, kept = f32(o[0]), f32(o[3]), f32(1 - o[4])
    if velocity.size:
        for i in range(g.size):
            velocity[i] = g[i] if step == 1 else velocity[i] * momentum + kept * g[i]
        for i in range(g.size):
            g[i] = g[i] + momentum * velocity[i] if o[5] else velocity[i]
    for i in range(g.size):
        p[i] -= rate * g[i]


@_inline
def _adam(
    p: Floats, g: Floats, m: Floats, v: Floats, most: Floats, o: Options, rate: float, root: float
) -> None:
    _lerp(m, g, 1 - o[3])
    _average_squares(v, g, o[4])
    if most.size:
        for i in range(g.size):
            most[i] = max(most[i], v[i])
        v = most
    shrink, eps = f32(1 - o[0] * o[1] * o[7]), f32(o[5])
    for i in range(g.size):
        p[i] = p[i] * shrink - f32(rate) * m[i] / (np.sqrt(v[i]) / f32(root) + eps)


@_inline
def _adagrad(p: Floats, g: Floats, total: Floats, o: Options, step: int) -> None:
    rate, eps = f32(o[0] / (1 + (step - 1) * o[3])), f32(o[4])
    for i in range(g.size):
        total[i] += g[i] * g[i]
        p[i] -= rate * g[i] / (np.sqrt(total[i]) + eps)


@_inline
def _rmsprop(p: Floats, g: Floats, v: Floats, velocity: Floats, m: Floats, o: Options) -> None:
    rate, eps, momentum = f32(o[0]), f32(o[4]), f32(o[5])
    _average_squares(v, g, o[3])
    if m.size:
        _lerp(m, g, 1 - o[3])
        for i in range(g.size):
            g[i] /= np.sqrt(v[i] - m[i] * m[i]) + eps
    else:
        for i in range(g.size):
            g[i] /= np.sqrt(v[i]) + eps
    if velocity.size:
        for i in range(g.size):
            velocity[i] = g[i] = velocity[i] * momentum + g[i]
    for i in range(g.size):
        p[i] -= rate * g[i]


@_inline
def _tile(state: Floats, place: int, at: int, length: int) -> Floats:
    return state[place + at : place + at + length] if place >= 0 else state[:0]


@_kernel
def update(
    table: Ints,
    present: Mask,
    options: Options,
    steps: Ints,
    weights: Floats,
    state: Floats,
    gradients: Floats,
    divisor: float,
) -> None:
    """Apply gradients / divisor to each present piece that has an optimizer."""
    scratch = np.empty(_TILE, np.float32)
    for row in range(len(table)):
        piece = table[row]
        if not present[piece[TENSOR]] or piece[GROUP] < 0:
            continue
        o = options[piece[GROUP]]
        rule = int(o[-1])
        steps[row] += 1
        step = steps[row]
        signed, decay = f32(-divisor if o[2] else divisor), f32(o[1])
        rate = root = 0.0
        if rule == 1:
            rate, root = o[0] / (1 - o[3] ** float(step)), np.sqrt(1 - o[4] ** float(step))
            decay = f32(0) if o[7] else decay
        for at in range(0, piece[LENGTH], _TILE):
            length = min(_TILE, piece[LENGTH] - at)
            p, g = _tile(weights, piece[HOME], at, length), scratch[:length]
            pushed = _tile(gradients, piece[LANE], at, length)
            for i in range(length):
                g[i] = pushed[i] / signed + decay * p[i]
            first = _tile(state, piece[STATE], at, length)
            second = _tile(state, piece[STATE + 1], at, length)
            third = _tile(state, piece[STATE + 2], at, length)
            if rule == 0:
                _sgd(p, g, first, o, step)
            elif rule == 1:
                _adam(p, g, first, second, third, o, rate, root)
            elif rule == 2:
                _adagrad(p, g, first, o, step)
            else:
                _rmsprop(p, g, first, second, third, o)


@_kernel
def accumulate(
    table: Ints, present: Mask, gradients: Floats, weight: float, begun: Mask, total: Floats
) -> None:
    """total += weight * gradients, where a tensor that has not `begun` counts as zero."""
    for piece in table:
        tensor = piece[TENSOR]
        if present[tensor] and piece[GROUP] >= 0:
            g = _tile(gradients, piece[LANE], 0, piece[LENGTH])
            out = _tile(total, piece[LANE], 0, piece[LENGTH])
            if begun[tensor]:
                for i in range(g.size):
                    out[i] += f32(weight) * g[i]
            else:
                for i in range(g.size):
                    out[i] = f32(weight) * g[i]
            begun[tensor] = 1


@_kernel
def refresh(table: Ints, steps: Ints, seen: Ints, weights: Floats, out: Floats, sent: Mask) -> None:
    """Copy the pieces that have changed since a lane last saw them, and mark them in `sent`."""
    for row in range(len(table)):
        piece = table[row]
        sent[piece[TENSOR]] = seen[row] != steps[row]
        if seen[row] != steps[row]:
            seen[row] = steps[row]
            source = _tile(weights, piece[HOME], 0, piece[LENGTH])
            target = _tile(out, piece[LANE], 0, piece[LENGTH])
            for i in range(source.size):
                target[i] = source[i]


def compile_all() -> None:
    """Compile, or load from the cache, before a lease depends on this process being prompt."""
    table, ints = np.empty((0, COLUMNS), np.int64), np.empty(0, np.int64)
    floats, mask = np.empty(0, np.float32), np.empty(0, np.uint8)
    update(table, mask, np.empty((0, OPTION_COLUMNS)), ints, floats, floats, floats, 1.0)
    accumulate(table, mask, floats, 1.0, mask, floats)
    refresh(table, ints, ints, floats, floats, mask)
