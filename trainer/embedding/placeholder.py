"""The empty parameter that stands for a table's rows, in optimizers and in autograd."""

import sys
from typing import Any

import torch
from torch import nn

from shoal.errors import ShoalError

_FILLS = frozenset(("fill_", "normal_", "uniform_", "zero_"))


class Placeholder(nn.Parameter):
    def __getattribute__(self, name: str) -> Any:
        # Some of nn.init's functions only look at an empty tensor, and return.
        if name in _FILLS or sys._getframe(1).f_globals.get("__name__") == nn.init.__name__:
            raise ShoalError(
                "A table's weight is only a placeholder, so initializing it would change no row. "
                "Leave the table out of that, and build it with init_std= (0 for zeros), or with "
                "from_pretrained."
            )
        found = super().__getattribute__(name)
        return Placeholder(found, requires_grad=False) if name == "data" else found

    def __setattr__(self, name: str, value: Any) -> None:
        """Its gradient has the batch's rows, which torch would not let anyone assign."""
        if name == "grad" and value is not None:
            rows, value = value.detach(), torch.empty_like(self)
            super().__setattr__(name, value)
            value.data = rows
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)
