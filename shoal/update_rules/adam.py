"""torch.optim.Adam and AdamW."""

import numpy as np

from shoal.update_rules.arithmetic import LEAST_MEAN, flushed, least_square, lerp
from shoal.update_rules.rule import LR, OWN, WEIGHT_DECAY, Floats, Options, Rule, State, f32

BETA1, BETA2, EPS, AMSGRAD, DECOUPLED = range(OWN, OWN + 5)


Rates = tuple[f32, f32, f32, f32]


def rates_at(o: Options, step: int) -> Rates:
    """The rate, the correction of the second moment's root, and the two kinds of decay."""
    rate = f32(o[LR] / (1 - o[BETA1] ** float(step)))
    root = f32((1 - o[BETA2] ** float(step)) ** -0.5)
    if o[DECOUPLED]:
        return rate, root, f32(0), f32(1 - o[LR] * o[WEIGHT_DECAY])
    return rate, root, f32(o[WEIGHT_DECAY]), f32(1)


def update(p: Floats, g: Floats, out: Floats, state: State, o: Options, step: int, n: f32) -> None:
    apply(p, g, out, state, o, rates_at(o, step), n)


def update_row(p: Floats, g: Floats, state: State, o: Options, rates: Rates, n: f32) -> None:
    apply(p, g, p, state, o, rates, n)


def apply(
    p: Floats, g: Floats, out: Floats, state: State, o: Options, rates: Rates, n: f32
) -> None:
    (m, v, most), (rate, root, decay, shrink) = state, rates
    weight, old, new, eps = f32(1 - o[BETA1]), f32(o[BETA2]), f32(1 - o[BETA2]), f32(o[EPS])
    least = least_square(eps)
    for i in range(p.size):
        weight_now = p[i]
        x = g[i] / n + decay * weight_now
        mean, square = lerp(m[i], x, weight), v[i] * old + new * x * x
        m[i], v[i] = flushed(mean, LEAST_MEAN), flushed(square, least)
        if most.size:
            most[i] = square = max(most[i], square)
        p[i] = out[i] = weight_now * shrink - rate * mean / (np.sqrt(square) * root + eps)


RULE = Rule(
    name="Adam",
    options=("beta1", "beta2", "eps", "amsgrad", "decoupled_weight_decay"),
    state={"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"},
    update=update,
    update_row=update_row,
    row_rate=rates_at,
    helpers=(apply,),
    lazy=True,
    fixed=("amsgrad", "decoupled_weight_decay"),
    variants={"AdamW": {"decoupled_weight_decay": True}},
)
