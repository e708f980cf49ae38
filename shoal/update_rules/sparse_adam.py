"""torch.optim.SparseAdam."""

import numpy as np

from shoal.update_rules.rule import LR, OWN, Floats, Options, Rule, State, f32

BETA1, BETA2, EPS = range(OWN, OWN + 3)


def row_rate(o: Options, step: int) -> f32:
    return f32(o[LR] * np.sqrt(1 - o[BETA2] ** float(step)) / (1 - o[BETA1] ** float(step)))


def update_row(p: Floats, g: Floats, state: State, o: Options, rate: f32, n: f32) -> None:
    m, v, _ = state
    new, new_square, eps = f32(1 - o[BETA1]), f32(1 - o[BETA2]), f32(o[EPS])
    for i in range(p.size):
        x = g[i] / n
        m[i] = mean = m[i] + (x - m[i]) * new
        v[i] = square = v[i] + (x * x - v[i]) * new_square
        p[i] -= rate * (mean / (np.sqrt(square) + eps))


RULE = Rule(
    name="SparseAdam",
    options=("beta1", "beta2", "eps"),
    state={"exp_avg": None, "exp_avg_sq": None},
    update_row=update_row,
    row_rate=row_rate,
    torch_step="int",
)
