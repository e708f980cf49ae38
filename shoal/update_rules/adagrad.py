"""torch.optim.Adagrad."""

import numpy as np

from shoal.update_rules.rule import LR, OWN, WEIGHT_DECAY, Floats, Options, Rule, State, f32

LR_DECAY, EPS = range(OWN, OWN + 2)


def rate_at(o: Options, step: int) -> f32:
    return f32(o[LR] / (1 + (step - 1) * o[LR_DECAY]))


def update(p: Floats, g: Floats, out: Floats, state: State, o: Options, step: int, n: f32) -> None:
    total, rate, decay, eps = state[0], rate_at(o, step), f32(o[WEIGHT_DECAY]), f32(o[EPS])
    for i in range(p.size):
        x = g[i] / n + decay * p[i]
        total[i] = square = total[i] + x * x
        p[i] = out[i] = p[i] - rate * x / (np.sqrt(square) + eps)


def update_row(p: Floats, g: Floats, state: State, o: Options, rate: f32, n: f32) -> None:
    total, decay, eps = state[0], f32(o[WEIGHT_DECAY]), f32(o[EPS])
    for i in range(p.size):
        x = g[i] / n + decay * p[i]
        total[i] = square = total[i] + x * x
        p[i] -= rate * (x / (np.sqrt(square) + eps))


RULE = Rule(
    name="Adagrad",
    options=("lr_decay", "eps", "initial_accumulator_value"),
    state={"sum": None},
    update=update,
    update_row=update_row,
    row_rate=rate_at,
    fixed=("initial_accumulator_value",),
    first_state="initial_accumulator_value",
)
