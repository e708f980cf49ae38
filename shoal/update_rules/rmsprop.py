"""torch.optim.RMSprop."""

import numpy as np

from shoal.update_rules.arithmetic import LEAST_MEAN, flushed, least_square, lerp
from shoal.update_rules.rule import LR, OWN, WEIGHT_DECAY, Floats, Options, Rule, State, f32

ALPHA, EPS, MOMENTUM = range(OWN, OWN + 3)


def update(p: Floats, g: Floats, out: Floats, state: State, o: Options, step: int, n: f32) -> None:
    v, velocity, m = state
    rate, decay, eps, momentum = f32(o[LR]), f32(o[WEIGHT_DECAY]), f32(o[EPS]), f32(o[MOMENTUM])
    old, new = f32(o[ALPHA]), f32(1 - o[ALPHA])
    least = f32(0) if m.size else least_square(eps)  # or the variance could be negative
    if not m.size and not velocity.size:  # the compiler does not vectorize this case by itself
        for i in range(p.size):
            x = g[i] / n + decay * p[i]
            v[i] = square = flushed(v[i] * old + new * x * x, least)
            p[i] = out[i] = p[i] - rate * (x / (np.sqrt(square) + eps))
        return
    for i in range(p.size):
        x = g[i] / n + decay * p[i]
        v[i] = square = flushed(v[i] * old + new * x * x, least)
        if m.size:
            m[i] = mean = flushed(lerp(m[i], x, new), LEAST_MEAN)
            square -= mean * mean
        x /= np.sqrt(square) + eps
        if velocity.size:
            velocity[i] = x = flushed(velocity[i] * momentum + x, LEAST_MEAN)
        p[i] = out[i] = p[i] - rate * x


RULE = Rule(
    name="RMSprop",
    options=("alpha", "eps", "momentum", "centered"),
    state={"square_avg": None, "momentum_buffer": "momentum", "grad_avg": "centered"},
    update=update,
    fixed=("centered",),
)
