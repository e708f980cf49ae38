"""The helpers that rules share. `pserver/optim/kernels.py` compiles each."""

import numpy as np

from shoal.update_rules.rule import f32

_LEAST_NORMAL = np.finfo(f32).tiny
LEAST_MEAN = f32(1e-30)  # so that its product with a learning rate is not subnormal either


def lerp(average: f32, value: f32, weight: f32) -> f32:
    gap = value - average
    return average + weight * gap if weight < 0.5 else value - gap * (f32(1) - weight)


def flushed(value: f32, least: f32) -> f32:
    """Decaying state would stay subnormal for ever, which can triple the time of a step."""
    return f32(0) if abs(value) < least else value


def least_square(eps: f32) -> f32:
    """A subnormal square can be dropped only if its root is lost beside eps."""
    return _LEAST_NORMAL if eps >= 1e-10 else f32(0)
