"""One use of a table: from ids to rows, and from their gradient back to the table."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from shoal.errors import ShoalError
from shoal.tensors import row_kernels
from shoal.tensors.rows import Ids, Rows, Values
from shoal.trainer.arrays import as_array
from shoal.trainer.embedding.contents import INTEGERS, as_ids
from shoal.trainer.embedding.pooling import Bags, pool, scatter
from shoal.trainer.embedding.table import Table


class Lookup:
    """It gives a row for each id, unless `cut_into_bags` is called. A collection gives it a name."""

    def __init__(self, table: Table, input: torch.Tensor, name: str | None) -> None:
        self.table, self._name = table, name
        if not isinstance(input, torch.Tensor) or input.dtype not in INTEGERS:
            kind = input.dtype if isinstance(input, torch.Tensor) else type(input).__name__
            raise self.refusal(
                f"needs its ids as a tensor of integers, not {kind}. Read them as int64, since floats "
                "round large ids; for strings, use shoal.hash_ids"
            )
        table._check_placeholder()
        padding = table.padding_idx
        self.ids, places = row_kernels.distinct(as_ids(input), padding is not None, padding or 0)
        self.values = np.empty((len(self.ids), table.embedding_dim), np.float32)
        self.bags, self._shape = Bags(places, np.arange(len(places) + 1), False), input.shape
        self._weights: torch.Tensor | None = None
        self._counted = self._by_torch = False

    def cut_into_bags(self, ends: Ids, *, mean: bool, weights: torch.Tensor | None) -> None:
        self.bags, self._weights = Bags(self.bags.places, ends, mean), weights
        self._shape = torch.Size([len(ends) - 1])
        # torch sums a bag's gradients in an order of its own, which a lone bag's bits have to keep.
        self._by_torch = weights is not None or self._name is None

    def refusal(self, problem: str) -> ShoalError:
        name = self._name or (self.table._link and self.table._link.name)
        return ShoalError(f"The table {name or self.table!r} {problem}.")

    def output(self) -> torch.Tensor:
        """Once the values have been fetched."""
        weight, dim = self.table.weight, self.table.embedding_dim
        if not self._by_torch and weight.is_cpu and weight.dtype == torch.float32:
            return _pooled(weight, self, self.bags, (*self._shape, dim))
        # Only the distinct rows go to the device, with one of zeros for padding.
        count, (places, ends, mean) = len(self.ids), self.bags
        each = np.arange(count + 2)
        rows = _pooled(weight, self, Bags(each[:-1], each, False), (count + 1, dim)).to(weight)
        return functional.embedding_bag(
            torch.from_numpy(places).to(rows.device),
            rows,
            torch.from_numpy(ends).to(rows.device),
            mode="mean" if mean else "sum",
            per_sample_weights=None if self._weights is None else self._weights.flatten().to(rows),
            include_last_offset=True,
            padding_idx=None if self.table.padding_idx is None else count,
        ).view(*self._shape, dim)

    def add_gradient(self, values: Values) -> None:
        table, ids = self.table, self.ids
        if not (link := table._link):
            warnings.warn(
                "A shoal table is trained only in a job, so its gradient is dropped. Train with "
                "shoal.Trainer, or freeze the table with requires_grad_(False).",
                stacklevel=1,
            )
            return
        seen = None
        if link.bounds.min_count:  # a second backward pass sees nothing new
            seen = np.bincount(self.bags.places)[: len(ids)].astype("u4") * (not self._counted)
            self._counted = True
        link.gradient.add(Rows(True, link.number, ids, values, link.bounds, seen))


def look_up(lookups: Sequence[Lookup]) -> list[torch.Tensor]:
    """With one request to each shard."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise ShoalError("A trace would keep only this input's rows. Trace the rest of the model.")
    linked = [(link, each) for each in lookups if (link := each.table._link)]
    wanted = [Rows(True, link.number, each.ids, each.values) for link, each in linked]
    fetched = bool(linked) and linked[0][0].look_up(wanted)
    for each in lookups:
        if not (table := each.table)._link:
            table._check_here()
        if not (table._link and fetched):
            table._contents.read(each.ids, table.init_std, each.values)
    return [each.output() for each in lookups]


class _Pool(torch.autograd.Function):
    """Leads the rows' gradient to the placeholder, where clipping and zero_grad() find it."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, lookup: Lookup, bags: Bags, shape: Any) -> Any:
        ctx.lookup, ctx.bags = lookup, bags
        out = torch.empty(shape, dtype=torch.float32, device="cpu")
        pool(lookup.values, *bags, out.numpy().reshape(-1, shape[-1]))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        rows, dim = ctx.lookup.values.shape
        bags: Bags = ctx.bags
        ctx.lookup.add_gradient(scatter(as_array(gradient).reshape(-1, dim), *bags, rows))
        return None, None, None, None


def _pooled(weight: torch.Tensor, lookup: Lookup, bags: Bags, shape: Sequence[int]) -> torch.Tensor:
    return _Pool.apply(weight, lookup, bags, shape)  # type: ignore[no-any-return, no-untyped-call]
