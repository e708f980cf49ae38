"""State that decays ends at zero, since subnormal floats are slow. The weights still match torch."""

import numpy as np
import pytest
import torch
from torch.optim import SGD, Adam, RMSprop

from shoal.pserver import kernels

# The optimizer, its kernel's options, and which of the three fields of state the kernel has.
RULES = {
    "SGD": (lambda p, eps: SGD(p, 0.01, 0.9), lambda eps: [0.9, 0, 0, 0, 0, 0], [0]),
    "Adam": (
        lambda p, eps: Adam(p, 0.01, (0.9, 0.9), eps),
        lambda eps: [0.9, 0.9, eps, 0, 0, 1],
        [0, 1],
    ),
    "RMSprop": (lambda p, eps: RMSprop(p, 0.01, 0.9, eps), lambda eps: [0.9, eps, 0, 0, 0, 3], [0]),
    "momentum": (
        lambda p, eps: RMSprop(p, 0.01, 0.9, eps, momentum=0.9),
        lambda eps: [0.9, eps, 0.9, 0, 0, 3],
        [0, 1],
    ),
    "centered": (
        lambda p, eps: RMSprop(p, 0.01, 0.9, eps, centered=True),
        lambda eps: [0.9, eps, 0, 1, 0, 3],
        [0, 2],
    ),
}


def state_after(rule, gradients, eps=1e-8):
    build, options, fields = RULES[rule]
    plain = torch.ones(1)
    optimizer = build([plain], eps)
    table = np.array([[0, 0, 0, 0, 1, *(f if f in fields else -1 for f in range(3))]])
    row, mask = np.array([[0.01, 0, 0, *options(eps)]]), np.ones(1, np.uint8)
    steps, seen = np.zeros((2, 1), np.int64)
    weights, lane, state = np.ones(1, "f"), np.ones(1, "f"), np.zeros(3, "f")
    for gradient in np.array(gradients, "f")[:, None]:
        kernels.update(table, mask, row, steps, weights, state, gradient, 1.0, seen, lane, mask)
        plain.grad = torch.from_numpy(gradient)
        optimizer.step()
    assert weights.item() == pytest.approx(plain.item(), abs=1e-5)
    return state.tolist()


@pytest.mark.parametrize("rule", RULES)
def test_the_state_of_a_weight_without_gradients_ends_at_zero(rule):
    state = state_after(rule, [1] + [0] * 1100)
    assert not any(state[1:] if rule == "centered" else state)  # that one keeps its square


@pytest.mark.parametrize(("rule", "eps"), [("Adam", 0), ("RMSprop", 0), ("centered", 1e-8)])
def test_a_subnormal_square_is_kept_where_it_matters(rule, eps):
    square = state_after(rule, [1e-19] * 20, eps)[rule == "Adam"]
    assert 0 < square < np.finfo("f").tiny
