"""Compiles each rule's arithmetic into a loop over a shard's pieces, and one over single rows."""

import inspect
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from shoal.tensors.prefetch import AHEAD, prefetch_row
from shoal.tensors.row_kernels import inline, lean_kernel
from shoal.tensors.rows import Ids, Values
from shoal.update_rules.arithmetic import flushed, least_square, lerp
from shoal.update_rules.registry import RULES
from shoal.update_rules.rule import MAXIMIZE, MOST_STATE, Floats, Options, Rule, State, f32

Ints = NDArray[np.int64]
Mask = NDArray[np.uint8]

# The columns of a shard's `places`, which has a line for each piece. They count 4-byte words.
# SPAN is how much of the piece one call of its rule updates.
TENSOR, GROUP, LANE, HOME, LENGTH, SPAN, STATE = range(7)
COLUMNS = STATE + MOST_STATE

_CALLED = {f for r in RULES.values() for f in (r.update, r.update_row, r.row_rate, *r.helpers) if f}
# LLVM inlines them, since numba's inline="always" loses track of variables that a branch sets.
for _function in (flushed, least_square, lerp, *_CALLED):
    register_jitable(error_model="numpy", forceinline=True)(_function)


@inline
def words(memory: Floats, place: int, length: int, at: int = 0) -> Floats:
    return memory[place + at : place + at + length] if place >= 0 else memory[:0]


@cache
def piece_kernel(rule: Rule) -> Callable[..., None]:
    update = rule.update
    assert update

    def update_pieces(
        numbers: Ints,
        places: Ints,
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
        """Apply gradients / divisor to the present ones of these pieces, and send them to a lane."""
        for number in numbers:
            piece = places[number]
            if not present[piece[TENSOR]]:
                continue
            seen[number] = steps[number] = step = steps[number] + 1
            sent[piece[TENSOR]] = 1
            o, length = options[piece[GROUP]], piece[SPAN]
            for at in range(0, piece[LENGTH], length):
                p = words(weights, piece[HOME], length, at)
                g, out = (
                    words(gradients, piece[LANE], length, at),
                    words(lane, piece[LANE], length, at),
                )
                own = (
                    words(state, piece[STATE], length, at),
                    words(state, piece[STATE + 1], length, at),
                    words(state, piece[STATE + 2], length, at),
                )
                update(p, g, out, own, o, step, f32(-divisor if o[MAXIMIZE] else divisor))

    return _compiled(update_pieces, rule, update)


@cache
def row_kernel(rule: Rule) -> Callable[..., None]:
    update_row, row_rate, count = rule.update_row, rule.row_rate, len(rule.state)
    assert update_row and row_rate

    def update_rows(
        o: Options,
        step: int,
        divisor: float,
        gradients: Values,
        weights: Floats,
        starts: Ids,
        state: State,
        state_starts: Ids,
        state_width: int,
    ) -> None:
        """The ends of `weights` may cut a row, and then cut its state alike."""
        rate, n = row_rate(o, step), f32(-divisor if o[MAXIMIZE] else divisor)
        (first, second, third), width = state, gradients.shape[1]
        for row in range(starts.size):
            if row + AHEAD < starts.size:
                prefetch_row(weights, starts[row + AHEAD], width)
                for field in range(count):
                    prefetch_row(state[field], state_starts[row + AHEAD], state_width)
            start, at = starts[row], max(0, state_starts[row])
            low, high = max(0, start), min(weights.size, start + width)
            if low < high:
                end = at + min(high - low, state_width)
                own = first[at:end], second[at:end], third[at:end]
                g = gradients[row, low - start : high - start]
                update_row(weights[low:high], g, own, o, rate, n)

    return _compiled(update_rows, rule, update_row)


def padded(state: list[Floats]) -> tuple[Floats, ...]:
    """As a row kernel takes it."""
    return (*state, *[np.empty(0, f32)] * (MOST_STATE - len(state)))


def _compiled(loop: Callable[..., None], rule: Rule, inner: Any) -> Callable[..., None]:
    # numba files its cache by this name, and by itself would not see that a rule has been edited.
    sources = (inspect.getsource(inspect.getmodule(part) or part) for part in (inner, lerp, Rule))
    loop.__qualname__ = f"{loop.__name__}_{rule.name}_{zlib.crc32(''.join(sources).encode()):x}"
    return lean_kernel(loop)
