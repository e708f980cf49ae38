"""The empty parameter that stands for a table's rows, in optimizers and in autograd."""

import sys
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import nn

from shoal.errors import ShoalError
from shoal.tensors.row_kernels import summed
from shoal.tensors.rows import Rows
from shoal.trainer.arrays import as_array
from shoal.trainer.private_apis import version_of

_FILLS = frozenset(("fill_", "normal_", "uniform_", "zero_"))


class Gradient:
    """A batch's gradient for a table. It is summed, and made a tensor, only when that is needed."""

    def __init__(self) -> None:
        self._parts: list[Rows] = []
        self._tensor: torch.Tensor | None = None  # of the only part, if the user has had it

    def add(self, rows: Rows) -> None:
        # zero_grad(set_to_none=False) forgets the rows of a sparse gradient.
        if (tensor := self._tensor) is not None:
            earlier = self.rows() if not version_of(tensor) or tensor.any() else None
            self._parts, self._tensor = [earlier] if earlier else [], None
        self._parts.append(rows)

    def rows(self) -> Rows | None:
        if len(self._parts) > 1:
            self._parts = [summed(self._parts, [1.0] * len(self._parts))]
        if self._parts and self._tensor is not None:
            return self._parts[0]._replace(values=as_array(self._tensor))
        return self._parts[0] if self._parts else None

    def tensor(self, like: torch.Tensor) -> torch.Tensor | None:
        if self._tensor is None and (rows := self.rows()):
            self._tensor = torch.from_numpy(rows.values).to(like)
        return self._tensor

    def replace(self, tensor: torch.Tensor | None) -> None:
        rows = None if tensor is None else self.rows()
        if tensor is not None and rows and tensor.shape != rows.values.shape:
            raise ShoalError(
                f"A table's gradient has a row for each id of the batch, so it must keep its shape, "
                f"{list(rows.values.shape)}, and cannot become {list(tensor.shape)}."
            )
        self._parts, self._tensor = [rows] if rows else [], tensor


class Placeholder(nn.Parameter):
    """Its `grad` has the batch's rows, which torch's own could not have."""

    @cached_property
    def gradient_of_rows(self) -> Gradient:
        return Gradient()

    def __getattribute__(self, name: str) -> Any:
        # Some of nn.init's functions only look at an empty tensor, and return.
        if sys._getframe(1).f_globals.get("__name__") == nn.init.__name__:
            _refuse_filling()
        if name in _FILLS:
            return _refuse_filling
        if name == "grad":
            return self.gradient_of_rows.tensor(self)
        found = super().__getattribute__(name)
        return Placeholder(found, requires_grad=False) if name == "data" else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "grad":
            self.gradient_of_rows.replace(value)
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


def _refuse_filling(*_: object, **__: object) -> NoReturn:
    raise ShoalError(
        "A table's weight is only a placeholder, so initializing it would change no row. Leave it "
        "out, as with `if parameter.numel()`, and build the table with init_std= (0 for zeros), or "
        "with from_pretrained."
    )
