"""shoal.optim.FTRL."""

import numpy as np

from shoal.update_rules.rule import OWN, Floats, Options, Rule, State, f32, plain_rate

L1, L2, BETA = range(OWN, OWN + 3)


def update_row(p: Floats, g: Floats, state: State, o: Options, rate: f32, n: f32) -> None:
    (total, linear, _), l1, l2, beta = state, f32(o[L1]), f32(o[L2]), f32(o[BETA])
    for i in range(p.size if rate else 0):
        x, old_root = g[i] / n, np.sqrt(total[i])
        total[i] = square = total[i] + x * x
        root = np.sqrt(square)
        linear[i] = z = linear[i] + (x - (root - old_root) / rate * p[i])
        excess, resistance = min(max(z, -l1), l1) - z, (beta + root) / rate + l2
        p[i] = excess / resistance if resistance else f32(0)


def update(p: Floats, g: Floats, out: Floats, state: State, o: Options, step: int, n: f32) -> None:
    update_row(p, g, state, o, plain_rate(o, step), n)
    for i in range(p.size):
        out[i] = p[i]


RULE = Rule(
    name="FTRL",
    options=("l1", "l2", "beta"),
    state={"sum": None, "linear": None},
    update=update,
    update_row=update_row,
    row_rate=plain_rate,
    rate_sets_weights=True,
    torch_step="absent",
)
