"""torch.optim.SGD."""

from shoal.update_rules.arithmetic import LEAST_MEAN, flushed
from shoal.update_rules.rule import (
    LR,
    OWN,
    WEIGHT_DECAY,
    Floats,
    Options,
    Rule,
    State,
    f32,
    plain_rate,
)

MOMENTUM, DAMPENING, NESTEROV = range(OWN, OWN + 3)


def update(p: Floats, g: Floats, out: Floats, state: State, o: Options, step: int, n: f32) -> None:
    velocity, nesterov = state[0], o[NESTEROV] != 0
    rate, decay, momentum = f32(o[LR]), f32(o[WEIGHT_DECAY]), f32(o[MOMENTUM])
    old, new = (f32(0), f32(1)) if step == 1 else (momentum, f32(1 - o[DAMPENING]))
    for i in range(p.size):
        x = g[i] / n + decay * p[i]
        if velocity.size:
            velocity[i] = moved = flushed(velocity[i] * old + new * x, LEAST_MEAN)
            x = x + momentum * moved if nesterov else moved
        p[i] = out[i] = p[i] - rate * x


def update_row(p: Floats, g: Floats, state: State, o: Options, rate: f32, n: f32) -> None:
    decay = f32(o[WEIGHT_DECAY])
    for i in range(p.size):
        p[i] -= rate * (g[i] / n + decay * p[i])


RULE = Rule(
    name="SGD",
    options=("momentum", "dampening", "nesterov"),
    state={"momentum_buffer": "momentum"},
    update=update,
    update_row=update_row,
    row_rate=plain_rate,
    fixed=("nesterov",),
    moves_all_rows=("momentum",),
    torch_step="absent",
)
