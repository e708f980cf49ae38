"""Optimizer updates, in torch.optim's order of operations.

There is no fast-math, so an element's bits do not depend on where its block starts. Each update is
one loop over memory, which vectorizes: its branches are the same for every element.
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
# A row of options is that of cluster.spec.pack_options, and last the rule's position in this list.
KERNELS = ("SGD", "Adam", "Adagrad", "RMSprop", "SparseAdam")

f32 = np.float32
_inline = numba.njit(error_model="numpy", inline="always")
_kernel = numba.njit(error_model="numpy", nogil=True, cache=True)
_LEAST_NORMAL = np.finfo(f32).tiny
_LEAST_MEAN = f32(1e-30)  # so that its product with a learning rate is not subnormal either


@_inline
def _lerp(average: f32, value: f32, weight: f32) -> f32:
    gap = value - average
    return average + weight * gap if weight < 0.5 else value - gap * (f32(1) - weight)


@_inline
def _flushed(value: f32, least: f32) -> f32:
    """Decaying state would stay subnormal for ever, which can triple the time of a step."""
    return f32(0) if abs(value) < least else value


@_inline
def _least_square(eps: f32) -> f32:
    """A subnormal square can be dropped only if its root is lost beside eps."""
    return _LEAST_NORMAL if eps >= 1e-10 else f32(0)


@_inline
def _words(memory: Floats, place: int, length: int) -> Floats:
    return memory[place : place + length] if place >= 0 else memory[:0]


@_kernel
def _sgd(
    p: Floats, g: Floats, out: Floats, velocity: Floats, o: Options, step: int, n: f32
) -> None:
    rate, decay, momentum, nesterov = f32(o[0]), f32(o[1]), f32(o[3]), o[5] != 0
    old, new = (f32(0), f32(1)) if step == 1 else (momentum, f32(1 - o[4]))
    for i in range(p.size):
        x = g[i] / n + decay * p[i]
        if velocity.size:
            velocity[i] = moved = _flushed(velocity[i] * old + new * x, _LEAST_MEAN)
            x = x + momentum * moved if nesterov else moved
        p[i] = out[i] = p[i] - rate * x


@_kernel
def _adam(
    p: Floats,
    g: Floats,
    out: Floats,
    m: Floats,
    v: Floats,
    most: Floats,
    o: Options,
    step: int,
    n: f32,
) -> None:
    rate, root = f32(o[0] / (1 - o[3] ** float(step))), f32((1 - o[4] ** float(step)) ** -0.5)
    decay, shrink = (f32(0), f32(1 - o[0] * o[1])) if o[7] else (f32(o[1]), f32(1))
    weight, old, new, eps = f32(1 - o[3]), f32(o[4]), f32(1 - o[4]), f32(o[5])
    least = _least_square(eps)
    for i in range(p.size):
        weight_now = p[i]
        x = g[i] / n + decay * weight_now
        mean, square = _lerp(m[i], x, weight), v[i] * old + new * x * x
        m[i], v[i] = _flushed(mean, _LEAST_MEAN), _flushed(square, least)
        if most.size:
            most[i] = square = max(most[i], square)
        p[i] = out[i] = weight_now * shrink - rate * mean / (np.sqrt(square) * root + eps)


@_kernel
def _adagrad(
    p: Floats, g: Floats, out: Floats, total: Floats, o: Options, step: int, n: f32
) -> None:
    rate, decay, eps = f32(o[0] / (1 + (step - 1) * o[3])), f32(o[1]), f32(o[4])
    for i in range(p.size):
        x = g[i] / n + decay * p[i]
        total[i] = square = total[i] + x * x
        p[i] = out[i] = p[i] - rate * x / (np.sqrt(square) + eps)


@_kernel
def _rmsprop(
    p: Floats, g: Floats, out: Floats, v: Floats, velocity: Floats, m: Floats, o: Options, n: f32
) -> None:
    rate, decay, eps, momentum = f32(o[0]), f32(o[1]), f32(o[4]), f32(o[5])
    old, new = f32(o[3]), f32(1 - o[3])
    least = f32(0) if m.size else _least_square(eps)  # or the variance could be negative
    if not m.size and not velocity.size:  # the compiler does not vectorize this case by itself
        for i in range(p.size):
            x = g[i] / n + decay * p[i]
            v[i] = square = _flushed(v[i] * old + new * x * x, least)
            p[i] = out[i] = p[i] - rate * (x / (np.sqrt(square) + eps))
        return
    for i in range(p.size):
        x = g[i] / n + decay * p[i]
        v[i] = square = _flushed(v[i] * old + new * x * x, least)
        if m.size:
            m[i] = mean = _flushed(_lerp(m[i], x, new), _LEAST_MEAN)
            square -= mean * mean
        x /= np.sqrt(square) + eps
        if velocity.size:
            velocity[i] = x = _flushed(velocity[i] * momentum + x, _LEAST_MEAN)
        p[i] = out[i] = p[i] - rate * x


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
    seen: Ints,
    lane: Floats,
    sent: Mask,
) -> None:
    """Apply gradients / divisor to each present piece that has an optimizer.

    The new values go to the lane in the same pass, as `refresh` would send them.
    """
    for row in range(len(table)):
        piece = table[row]
        if not present[piece[TENSOR]] or piece[GROUP] < 0:
            continue
        seen[row] = steps[row] = step = steps[row] + 1
        sent[piece[TENSOR]] = 1
        o, length = options[piece[GROUP]], piece[LENGTH]
        n = f32(-divisor if o[2] else divisor)
        p = _words(weights, piece[HOME], length)
        g, out = _words(gradients, piece[LANE], length), _words(lane, piece[LANE], length)
        first = _words(state, piece[STATE], length)
        second = _words(state, piece[STATE + 1], length)
        third = _words(state, piece[STATE + 2], length)
        if o[-1] == 0:
            _sgd(p, g, out, first, o, step, n)
        elif o[-1] == 1:
            _adam(p, g, out, first, second, third, o, step, n)
        elif o[-1] == 2:
            _adagrad(p, g, out, first, o, step, n)
        elif o[-1] == 3:
            _rmsprop(p, g, out, first, second, third, o, n)


@_kernel
def accumulate(
    table: Ints, present: Mask, gradients: Floats, weight: float, begun: Mask, total: Floats
) -> None:
    """total += weight * gradients, where a tensor that has not `begun` counts as zero."""
    for piece in table:
        tensor = piece[TENSOR]
        if present[tensor] and piece[GROUP] >= 0:
            g = _words(gradients, piece[LANE], piece[LENGTH])
            out = _words(total, piece[LANE], piece[LENGTH])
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
        if seen[row] != steps[row]:
            sent[piece[TENSOR]] = 1
            seen[row] = steps[row]
            source = _words(weights, piece[HOME], piece[LENGTH])
            target = _words(out, piece[LANE], piece[LENGTH])
            for i in range(source.size):
                target[i] = source[i]


@_kernel
def add_to(total: NDArray[np.float64], values: Floats) -> None:
    for i in range(values.size):
        total[i] += values[i]


@_kernel
def move_toward(average: Floats, values: Floats, weight: float) -> None:
    for i in range(values.size):
        average[i] = _lerp(average[i], values[i], f32(weight))


def compile_all() -> None:
    """Compile, or load from the cache, before a lease depends on this process being prompt."""
    table, ints = np.empty((0, COLUMNS), np.int64), np.empty(0, np.int64)
    floats, mask = np.empty(0, np.float32), np.empty(0, np.uint8)
    update(
        table,
        mask,
        np.empty((0, 0)),
        ints,
        floats,
        floats,
        floats,
        1.0,
        ints,
        floats,
        mask,
    )
    accumulate(table, mask, floats, 1.0, mask, floats)
    refresh(table, ints, ints, floats, floats, mask)
    add_to(np.empty(0), floats)
    move_toward(floats, floats, 1.0)
