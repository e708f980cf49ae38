"""From a batch to its loss, by way of `loss=` or `step_fn=`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal.errors import ShoalError

Loss = Callable[[Any, Any], torch.Tensor]
StepFn = Callable[[Any, Any], torch.Tensor | tuple[Any, ...] | None]


class Objective:
    prefix = "val_"  # of the names of validation's metrics

    def __init__(self, loss: Loss | None, step_fn: StepFn | None) -> None:
        if loss is not None and step_fn is not None:
            raise ShoalError("Pass loss or step_fn, not both.")
        self._loss, self._step_fn = loss, step_fn

    def require(self, purpose: str) -> None:
        if self._loss is None and self._step_fn is None:
            raise ShoalError(f"{purpose} needs a loss. Pass loss= or step_fn= to the Trainer.")

    def run(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor | None, tuple[Any, ...]]:
        """The loss, which is None for a batch to skip, and what to update the metrics with."""
        if self._step_fn is not None:
            if (returned := self._step_fn(model, batch)) is None:
                return None, ()
            loss, *rest = returned if isinstance(returned, tuple) and returned else (returned,)
        elif self._loss is not None and isinstance(batch, tuple | list) and len(batch) == 2:
            rest = [model(batch[0]), batch[1]]
            loss = self._loss(*rest)
        else:
            raise ShoalError(
                f"loss= needs batches of (inputs, targets), but this one is a {type(batch).__name__}. "
                "Have decode return that pair, or pass step_fn=."
            )
        return checked_loss(loss), tuple(rest)

    def evaluate(
        self, model: nn.Module, batch: Any
    ) -> tuple[dict[str, torch.Tensor] | None, tuple[Any, ...]]:
        """As `run`, in validation. The loss is among named outputs."""
        loss, rest = self.run(model, batch)
        return None if loss is None else {"loss": loss}, rest


def checked_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        what = f"of shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise ShoalError(f"The loss must be a tensor of one number, not {what}. Return its mean.")
    return loss
