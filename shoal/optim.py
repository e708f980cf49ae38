"""Optimizers for tables. They work in plain PyTorch too, with dense and with sparse gradients."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from shoal.errors import real_number

__all__ = ["FTRL", "RowWiseAdagrad"]


class _ByRows(Optimizer):
    """A sparse gradient changes only the rows that it has."""

    def __init__(self, params: ParamsT, **options: float) -> None:
        super().__init__(params, {name: real_number(name, v, 0) for name, v in options.items()})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state, rows = self.state[parameter], tuple[torch.Tensor, ...]()
                state.update(state or self._first_state(parameter, group))
                if gradient.is_sparse:
                    gradient = gradient.coalesce()
                    if gradient.sparse_dim() > 1:
                        raise ValueError(
                            "A sparse gradient must have whole rows, as an embedding's has."
                        )
                    rows, gradient = (gradient.indices()[0],), gradient.values()
                weights, own = parameter[rows], {name: each[rows] for name, each in state.items()}
                self._update(weights, gradient, own, group)
                if rows:
                    parameter[rows] = weights
                    for name, values in own.items():
                        state[name][rows] = values
        return loss

    def _first_state(self, parameter: torch.Tensor, group: Any) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def _update(
        self, weights: torch.Tensor, gradient: torch.Tensor, state: Any, group: Any
    ) -> None:
        """In place."""
        raise NotImplementedError


class RowWiseAdagrad(_ByRows):
    """Adagrad with one sum for each row: that of the mean of the row's squared gradients.

    A tensor's rows lie along its first dimension. The arguments are those of torch's Adagrad.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        eps: float = 1e-10,
        *,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
        )

    def _first_state(self, parameter: torch.Tensor, group: Any) -> dict[str, torch.Tensor]:
        return {"sum": parameter.new_full(parameter.shape[:1], group["initial_accumulator_value"])}

    def _update(
        self, weights: torch.Tensor, gradient: torch.Tensor, state: Any, group: Any
    ) -> None:
        total, width = state["sum"], math.prod(weights.shape[1:])
        rows = gradient.add(weights, alpha=group["weight_decay"]).reshape(total.numel(), width)
        total += rows.square().mean(1).view_as(total)
        scale = group["lr"] / (total.sqrt() + group["eps"])
        weights -= (scale.view(-1, 1) * rows).view_as(weights)


class FTRL(_ByRows):
    """FTRL-Proximal, from McMahan et al. (2013), "Ad Click Prediction: a View from the Trenches".

    Args:
        lr: The paper's alpha. A step with a rate of 0 changes nothing.
        l1: A weight is exactly 0 while its summed gradient is within this.
        l2: Shrinks the other weights.
        beta: Damps a weight's first steps.
    """

    def __init__(
        self, params: ParamsT, lr: float = 0.1, l1: float = 0.0, l2: float = 0.0, beta: float = 1.0
    ) -> None:
        super().__init__(params, lr=lr, l1=l1, l2=l2, beta=beta)

    def _first_state(self, parameter: torch.Tensor, group: Any) -> dict[str, torch.Tensor]:
        return {name: torch.zeros_like(parameter) for name in ("sum", "linear")}

    def _update(
        self, weights: torch.Tensor, gradient: torch.Tensor, state: Any, group: Any
    ) -> None:
        if not (rate := group["lr"]):
            return
        total, linear, old_root = state["sum"], state["linear"], state["sum"].sqrt()
        root = total.add_(gradient.square()).sqrt()
        linear += gradient - (root - old_root) / rate * weights
        excess = linear.clamp(-group["l1"], group["l1"]) - linear
        resistance = (group["beta"] + root) / rate + group["l2"]
        weights.copy_(torch.where(resistance > 0, excess / resistance, 0))
