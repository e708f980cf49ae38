"""shoal.optim.RowWiseAdagrad."""

import numpy as np

from shoal.update_rules.rule import OWN, WEIGHT_DECAY, Floats, Options, Rule, State, f32, plain_rate

EPS = OWN


def update_row(p: Floats, g: Floats, state: State, o: Options, rate: f32, n: f32) -> None:
    total, decay, squares = state[0], f32(o[WEIGHT_DECAY]), f32(0)
    for i in range(p.size):
        x = g[i] / n + decay * p[i]
        squares += x * x
    total[:] = square = total[0] + squares / f32(p.size)
    scale = rate / (np.sqrt(square) + f32(o[EPS]))
    for i in range(p.size):
        p[i] -= scale * (g[i] / n + decay * p[i])


def update(p: Floats, g: Floats, out: Floats, state: State, o: Options, step: int, n: f32) -> None:
    update_row(p, g, state, o, plain_rate(o, step), n)
    for i in range(p.size):
        out[i] = p[i]


RULE = Rule(
    name="RowWiseAdagrad",
    options=("eps", "initial_accumulator_value"),
    state={"sum": None},
    update=update,
    update_row=update_row,
    row_rate=plain_rate,
    row_wise=True,
    fixed=("initial_accumulator_value",),
    first_state="initial_accumulator_value",
    torch_step="absent",
)
