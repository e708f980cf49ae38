"""State that decays ends at zero, since subnormal floats are slow. The weights still match torch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, RMSprop

from shoal.checkpoint.parts import WEIGHT
from shoal.proto import job_pb2
from shoal.pserver.dense.blocks import Blocks
from shoal.pserver.optim.options import PackedOptions
from shoal.tensors import row_kernels
from shoal.tensors.blocks import lazy_memory
from shoal.trainer.model.replica import Replica
from shoal.trainer.optim.optimizers import Optimizers

RULES = {
    "SGD": lambda p, eps: SGD(p, 0.01, 0.9),
    "Adam": lambda p, eps: Adam(p, 0.01, (0.9, 0.9), eps),
    "RMSprop": lambda p, eps: RMSprop(p, 0.01, 0.9, eps),
    "momentum": lambda p, eps: RMSprop(p, 0.01, 0.9, eps, momentum=0.9),
    "centered": lambda p, eps: RMSprop(p, 0.01, 0.9, eps, centered=True),
}


def state_after(rule, gradients, eps=1e-8):
    model = nn.ParameterList([torch.ones(1)])
    optimizer = RULES[rule](model.parameters(), eps)
    optimizers = Optimizers(optimizer)
    spec = job_pb2.Spec(tensors=Replica(model, optimizers, {}, 0).tensors, groups=optimizers.groups)
    blocks, options = Blocks(spec, 0, 1), PackedOptions(spec.groups).of(b"").kernels
    buffer = blocks.new_buffer(lazy_memory(blocks.layout.size))
    blocks.fields[0][WEIGHT][:] = 1
    for gradient in np.array(gradients, "f")[:, None]:
        blocks.update(blocks.mask(b"\1"), gradient, 1.0, options, buffer)
        model[0].grad = torch.from_numpy(gradient)
        optimizer.step()
    state = {name: values.item() for name, values in blocks.fields[0].items()}
    assert state.pop(WEIGHT) == pytest.approx(model[0].item(), abs=1e-5)
    return state


@pytest.mark.parametrize("rule", RULES)
def test_the_state_of_a_weight_without_gradients_ends_at_zero(rule):
    state = state_after(rule, [1] + [0] * 1100)
    if rule == "centered":  # that one keeps its square
        del state["square_avg"]
    assert set(state.values()) == {0}


@pytest.mark.parametrize(
    ("rule", "eps", "square"),
    [("Adam", 0, "exp_avg_sq"), ("RMSprop", 0, "square_avg"), ("centered", 1e-8, "square_avg")],
)
def test_a_subnormal_square_is_kept_where_it_matters(rule, eps, square):
    assert 0 < state_after(rule, [1e-19] * 20, eps)[square] < np.finfo("f").tiny


@pytest.mark.parametrize(("rule", "mean"), [("SGD", "momentum_buffer"), ("Adam", "exp_avg")])
def test_momentum_is_dropped_before_its_product_with_the_rate_is_subnormal(rule, mean):
    assert state_after(rule, [1e-28])[mean] > 0
    assert state_after(rule, [1e-28] + [0] * 50)[mean] == 0


def test_a_kernel_that_has_nowhere_to_be_cached_is_compiled_all_the_same():
    exec("def double(value): return 2 * value", names := {})  # numba finds no folder for it
    assert row_kernels.kernel(names["double"])(3) == 6
