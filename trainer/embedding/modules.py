"""The modules whose tables live on the shards."""

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables import IDS
from shoal.errors import ShoalError
from shoal.tensors import row_kernels
from shoal.tensors.rows import Ids, Values
from shoal.trainer.arrays import as_array
from shoal.trainer.embedding.table import INTEGERS, Table
from shoal.trainer.private_apis import after_backward, version_of


class _Lookups(Table):
    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, *, ids: Any = None, **options: Any
    ) -> Self:
        """A table that starts with these rows, under `ids` or else under 0, 1, 2 and so on."""
        weight = torch.as_tensor(embeddings)
        if weight.dim() != 2:
            raise ShoalError(f"embeddings must be a matrix of rows, not {list(weight.shape)}.")
        table = cls(weight.shape[1], **options)
        given = {WEIGHT: weight} | ({} if ids is None else {IDS: ids})
        table._take(table._contents_of(given, "from_pretrained", copy=True))
        table.weight.requires_grad_(not freeze)
        return table

    def _rows(self, input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The distinct ids' rows, then one of zeros if there is padding, and each id's place."""
        if not isinstance(input, torch.Tensor) or input.dtype not in INTEGERS:
            kind = input.dtype if isinstance(input, torch.Tensor) else type(input).__name__
            raise ShoalError(
                f"A table's ids must be a tensor of integers, not {kind}. Read them as int64, since "
                "floats round large ids; for strings, use shoal.hash_ids."
            )
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise ShoalError(
                "A trace would keep only this input's rows. Trace the rest of the model."
            )
        self._check_placeholder()
        padded, flat = (
            self.padding_idx is not None,
            input.cpu().long().contiguous().view(-1).numpy(),
        )
        ids, places = row_kernels.distinct(flat, padded, self.padding_idx or 0)
        values = np.empty((len(ids) + padded, self.embedding_dim), np.float32)
        values[len(ids) :] = 0
        if not (self._link and self._link(ids, values[: len(ids)])):
            self._read_here(ids, values)
        rows = _Attach.apply(self.weight, self, ids, values)  # type: ignore[no-untyped-call]
        return rows, torch.from_numpy(places).view(input.shape).to(rows.device)

    def _read_here(self, ids: Ids, out: Values) -> None:
        if not self._link:
            self._check_here()
        contents, found = self._contents, np.zeros(len(ids), np.bool_)
        for segment in contents.segments:
            row_kernels.search(segment[IDS], segment[WEIGHT], ids, out, found)
        row_kernels.fill_unseen(ids, found, contents.seed, self.init_std, out)


class Embedding(_Lookups):
    """A table with a row for any int64.

    Args:
        embedding_dim: The length of a row.
        init_std: The standard deviation of a row's first values.
        padding_idx: An id whose row is zeros, and is never trained.
    """

    def __init__(
        self, embedding_dim: int, *, init_std: float = 0.01, padding_idx: int | None = None
    ) -> None:
        super().__init__(embedding_dim, init_std, padding_idx)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, places = self._rows(input)
        if rows.is_cpu and rows.dtype == torch.float32:
            gathered: torch.Tensor = _Gather.apply(rows, places)  # type: ignore[no-untyped-call]
            return gathered
        return functional.embedding(places, rows)


class EmbeddingBag(_Lookups):
    """The sum or mean of each bag's rows. Bags are given as to torch.nn.EmbeddingBag."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        init_std: float = 0.01,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ShoalError(f"mode must be 'sum' or 'mean', not {mode!r}.")
        super().__init__(embedding_dim, init_std, padding_idx)
        self.mode, self.include_last_offset = mode, include_last_offset

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows, places = self._rows(input)
        if places.dim() == 2 and not places.shape[1]:  # which torch cannot cut into bags
            return rows.sum(0).expand(len(places), -1).clone()
        return functional.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if self.padding_idx is None else len(rows) - 1,
        )


class _Attach(torch.autograd.Function):
    """Leads the rows' gradient to the placeholder, where clipping and zero_grad() find it."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, table: Table, ids: Ids, rows: Values) -> Any:
        ctx.table, ctx.ids = table, ids
        return torch.from_numpy(rows).to(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        table, ids = ctx.table, ctx.ids
        if table._link:
            table._pending.append((ids, as_array(gradient[: len(ids)]), 1.0))
            after_backward(partial(_settle, table))
        else:
            warnings.warn(
                "A shoal table is trained only in a job, so its gradient is dropped. Train with "
                "shoal.Trainer, or freeze the table with requires_grad_(False).",
                stacklevel=1,
            )
        return None, None, None, None


def _settle(table: Table) -> None:
    """At the end of a backward pass, sum what each use of the table has added."""
    parts, table._pending, weight = table._pending, [], table.weight
    if not parts:
        return
    # zero_grad(set_to_none=False) forgets the rows of a sparse gradient.
    if weight.grad is not None and (not version_of(weight.grad) or weight.grad.any()):
        parts.insert(0, (table._gradient_ids, as_array(weight.grad), 1.0))
    table._gradient_ids, values = parts[0][:2] if len(parts) == 1 else row_kernels.summed(parts)
    weight.grad = torch.from_numpy(values).to(weight)


class _Gather(torch.autograd.Function):
    """As functional.embedding, whose backward pass takes many times as long on a CPU."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, places: torch.Tensor) -> Any:
        ctx.shape, ctx.places = rows.shape, places.view(-1).numpy()
        out = rows.new_empty((*places.shape, rows.shape[1]))
        torch.index_select(rows, 0, places.view(-1), out=out.view(-1, rows.shape[1]))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        total = np.zeros(ctx.shape, np.float32)
        row_kernels.add_rows(total, ctx.places, as_array(gradient).reshape(-1, ctx.shape[1]), 1.0)
        return torch.from_numpy(total), None
