"""What Shoal cannot honour is refused by name, before any process starts."""

import pytest
import torch
from torch import nn, optim
from torch.utils import data

import shoal


def step(self, closure=None):
    super().step(closure)


class Renamed(optim.Adam):
    pass


def hooked(parameters):
    optimizer = optim.SGD(parameters, 0.1)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (hooked, "step hooks"),
        (lambda p: optim.Adam(p, differentiable=True), "option differentiable=True"),
        (lambda p: [optim.SGD(p), optim.Adam(p)], "given to optimizers twice"),
        (lambda p: optim.SGD([*p, nn.Parameter(torch.ones(7))]), r"shape \[7\] that is not one of"),
    ],
)
def test_optimizers(make, message):
    model = nn.Linear(2, 2)
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.Trainer(model, make(list(model.parameters())))


def test_what_changes_no_maths_is_accepted():
    model = nn.Linear(2, 2)
    optimizer = Renamed([{"params": model.parameters(), "name": "all"}], fused=True)
    assert shoal.Trainer(model, optimizer).optimizer is optimizer


def sharing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(2, 2).double(), "'weight' has dtype float64"),
        (nn.Linear(2, 2).bfloat16(), "'weight' has dtype bfloat16"),
        (nn.Linear(2, 2, device="meta"), "on meta"),
        (sharing(), "share memory"),
    ],
)
def test_models(model, message):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.Trainer(model, optim.SGD(model.parameters()))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"mode": "sync"}, {}, "needs batches_per_step"),
        ({"mode": "fast"}, {}, "mode must be"),
        ({"batches_per_step": 2}, {}, "is for mode='sync'"),
        ({"mode": "sync", "batches_per_step": 2, "max_staleness": 1}, {}, "is for mode='async'"),
        ({"loss": None}, {}, "fit needs a loss"),
        ({}, {"max_epochs": None}, "Pass max_epochs or max_steps"),
        ({}, {"max_epochs": -1}, "max_epochs must be a whole number"),
        ({}, {"data": [1, 2]}, "not list"),
        ({}, {"data": data.DataLoader(Stream())}, "IterableDataset"),
    ],
)
def test_arguments(options, arguments, message):
    model = nn.Linear(2, 2)
    with pytest.raises(shoal.ShoalError, match=message):
        trainer = shoal.Trainer(model, optim.SGD(model.parameters()), **{"loss": max} | options)
        trainer.fit(**{"data": data.DataLoader([1]), "max_epochs": 1} | arguments)


def test_a_step_outside_a_loop():
    model = nn.Linear(2, 2)
    with pytest.raises(shoal.ShoalError, match="belongs inside"):
        shoal.Trainer(model, optim.SGD(model.parameters())).step()
