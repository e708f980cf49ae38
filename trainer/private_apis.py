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


def notice_deaths_only_in_next(iterator: Any) -> None:
    """Or the death of a DataLoader's worker would raise wherever the main thread happens to be."""
    torch._C._remove_worker_pids(id(iterator))
    iterator._worker_pids_set = False


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that torch.compile has wrapped, or else the model itself."""
    return getattr(model, "_orig_mod", model)


def has_call_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Without those that torch's base class and its schedulers give every optimizer."""
    common = vars(torch.optim.SGD([torch.empty(0)])).keys()
    added = {"step", "_opt_called", "_warned_capturable_if_run_uncaptured"}
    return {k: v for k, v in vars(optimizer).items() if k not in common and k not in added}


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep its schedulers from warning that it never steps."""
    vars(optimizer)["_opt_called"] = True


def reduction_of(metric: Any, state: str) -> Any:
    """The function that torchmetrics merges this state of several processes with, or None."""
    return metric._reductions[state]


def last_forward_value(metric: Any) -> Any:
    """What a torchmetrics metric has returned for its last batch, or None."""
    return metric._forward_cache


def mark_updated(metric: Any) -> None:
    """Have torchmetrics count a metric as updated, since its states were set from outside."""
    metric._update_count = 1
