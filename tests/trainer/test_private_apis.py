"""Each private name of another library still does what Shoal relies on."""

import subprocess
import sys
import warnings

import pytest
import torch
import torchmetrics
from torch import nn

from shoal.trainer import private_apis


def test_a_change_in_place_raises_a_tensors_version():
    tensor = torch.zeros(2)
    before = private_apis.version_of(tensor)
    assert private_apis.version_of(tensor + 1) == private_apis.version_of(tensor) == before
    tensor[1:].add_(1)
    assert private_apis.version_of(tensor) > before


def test_an_action_at_exit_runs_before_threads_are_joined():
    script = """
import threading
from shoal.trainer.private_apis import before_threads_end
released = threading.Event()
threading.Thread(target=lambda: print(released.wait(30))).start()
before_threads_end(released.set)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_modules_hooks_are_seen(kind):
    module = nn.Linear(1, 1)
    assert not private_apis.has_call_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert private_apis.has_call_hooks(module)


def test_a_compiled_model_is_unwrapped():
    model = nn.Linear(1, 1)
    compiled = torch.compile(model, backend="eager")
    assert private_apis.uncompiled(compiled) is private_apis.uncompiled(model) is model


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_an_optimizers_step_hooks_are_seen(register):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert not private_apis.has_step_hooks(optimizer)
    getattr(optimizer, register)(print)
    assert private_apis.has_step_hooks(optimizer)


@pytest.mark.parametrize("marked", [False, True])
def test_a_scheduler_does_not_warn_of_a_marked_optimizer(marked):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if marked:
        private_apis.mark_stepped(optimizer)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scheduler.step()
    assert bool(caught) != marked


def test_a_metric_says_how_its_state_is_merged():
    states = torch.tensor([2.0, 3.0])
    assert private_apis.reduction_of(torchmetrics.SumMetric(), "sum_value")(states) == 5
    assert private_apis.reduction_of(torchmetrics.MaxMetric(), "max_value")(states) == 3


def test_a_marked_metric_counts_as_updated():
    metric = torchmetrics.SumMetric()
    assert not metric.update_called
    private_apis.mark_updated(metric)
    assert metric.update_called
