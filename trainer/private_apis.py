"""Every private name of another library that Shoal relies on, since no public one serves."""

import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

# How often a tensor has been changed in place.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")


def before_threads_end(action: Callable[[], None]) -> None:
    """Run it when the interpreter exits, while threads can still be used, unlike in `atexit`."""
    threading._register_atexit(action)  # type: ignore[attr-defined]


def after_backward(action: Callable[[], None]) -> None:
    """Run it when the backward pass that is under way has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that torch.compile has wrapped, or else the model itself."""
    return getattr(model, "_orig_mod", model)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep its schedulers from warning that it never steps."""
    vars(optimizer)["_opt_called"] = True


def reduction_of(metric: Any, state: str) -> Any:
    """The function that torchmetrics merges this state of several processes with, or None."""
    return metric._reductions[state]


def mark_updated(metric: Any) -> None:
    """Have torchmetrics count a metric as updated, since its states were set from outside."""
    metric._update_count = 1
