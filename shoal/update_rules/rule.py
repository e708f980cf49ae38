"""What describes an optimizer.

Kernels are plain functions here, so that only shards import numba: `pserver/optim` compiles them.
They follow torch.optim's order of operations. There is no fast-math, so an element's bits do not
depend on where its block starts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

f32 = np.float32
Floats = NDArray[np.float32]
Options = NDArray[np.float64]
# One for each of the rule's `state`, in order. One that is turned off, or beyond those, is empty.
State = tuple[Floats, Floats, Floats]
MOST_STATE = 3

COMMON_OPTIONS = ("lr", "weight_decay", "maximize")
LR, WEIGHT_DECAY, MAXIMIZE, OWN = range(4)  # a rule's own options are at OWN and after it


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    name: str  # of its class in torch.optim or shoal.optim. Specs store it
    options: tuple[str, ...]  # its own, by torch's names. `betas` is beta1 and beta2
    state: Mapping[str, str | None]  # torch's name for each, and the option that turns it on
    # update(weights, gradient, out, state, options, step, divisor) applies gradient / divisor, which
    # has the sign for `maximize`. It writes the new weights to `out` too, in the same pass.
    # None if the optimizer takes only gradients of single rows.
    update: Callable[[Floats, Floats, Floats, State, Options, int, f32], None] | None = None
    # update_row(weights, gradient, state, options, rate, divisor) does so for one row, at the rate
    # that row_rate(options, step) gives. None if the optimizer takes no sparse gradient.
    update_row: Callable[[Floats, Floats, State, Options, Any, f32], None] | None = None
    row_rate: Callable[[Options, int], Any] | None = None
    helpers: tuple[Callable[..., Any], ...] = ()  # other functions of its module that those call
    lazy: bool = False  # its class takes no sparse gradient, so only tables use update_row
    # Its state is one number for each row, and `update` too takes one row at a time. A dense tensor
    # repeats the number along its row, and lies on one shard.
    row_wise: bool = False
    rate_sets_weights: bool = False  # they are a function of it, so it must not vary by the push
    fixed: tuple[str, ...] = ()  # options that choose the update or its start: they cannot be tuned
    moves_all_rows: tuple[str, ...] = ()  # options that move rows which a batch has not touched
    # Other classes of torch.optim that it runs, and the options that each implies.
    variants: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    first_state: str | None = None  # the option that its state starts at, if that is not 0
    torch_step: Literal["tensor", "int", "absent"] = "tensor"  # how torch's class counts its steps


def plain_rate(o: Options, step: int) -> f32:
    return f32(o[LR])
