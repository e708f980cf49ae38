"""The modules whose tables live on the shards."""

from typing import Any

import numpy as np
import torch

from shoal.errors import ShoalError
from shoal.tensors.rows import Ids
from shoal.trainer.embedding.contents import INTEGERS, as_ids
from shoal.trainer.embedding.lookups import Lookup, look_up
from shoal.trainer.embedding.table import Table
from shoal.trainer.private_apis import has_call_hooks


class Embedding(Table):
    """A table with a row for any int64.

    Args:
        embedding_dim: The length of a row.
        init_std: The standard deviation of a row's first values.
        padding_idx: An id whose row is zeros, and is never trained.
        min_count: How often training must see an id before it gets a row.
        steps_to_live: A row is evicted after this many steps that have not trained it.
        max_rows: Beyond this many, the rows that were trained longest ago are evicted.
        dtype: Of the stored weights: float32, float16 or bfloat16. Lookups give float32.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return look_up([self._lookup(None, input)])[0]

    def _lookup(self, name: str | None, input: torch.Tensor, *more: object) -> Lookup:
        lookup = Lookup(self, input, name)
        if more:
            raise lookup.refusal("takes only ids. For offsets and weights, use an EmbeddingBag")
        return lookup


class EmbeddingBag(Table):
    """The sum or mean of each bag's rows. Bags are given as to torch.nn.EmbeddingBag.

    Its other options are those of Embedding.
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        init_std: float = 0.01,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        min_count: int = 1,
        steps_to_live: int | None = None,
        max_rows: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ShoalError(f"mode must be 'sum' or 'mean', not {mode!r}.")
        super().__init__(
            embedding_dim,
            init_std=init_std,
            padding_idx=padding_idx,
            min_count=min_count,
            steps_to_live=steps_to_live,
            max_rows=max_rows,
            dtype=dtype,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return look_up([self._lookup(None, input, offsets, per_sample_weights)])[0]

    def _lookup(
        self, name: str | None, input: torch.Tensor, offsets: Any = None, weights: Any = None
    ) -> Lookup:
        lookup, mean = Lookup(self, input, name), self.mode == "mean"
        if input.dim() != (2 if offsets is None else 1):
            raise lookup.refusal(
                f"is given ids of shape {list(input.shape)} {'without' if offsets is None else 'with'} "
                "offsets. Give it a row of ids for each bag, or else flat ids and offsets"
            )
        if weights is not None and (
            mean or not torch.is_tensor(weights) or weights.shape != input.shape
        ):
            raise lookup.refusal(
                f"takes weights only with mode='sum', in a tensor of its ids' shape, {list(input.shape)}"
            )
        if offsets is None:
            ends = np.arange(input.shape[0] + 1) * input.shape[1]
        else:
            ends = self._ends(lookup, offsets, len(input))
        lookup.cut_into_bags(ends, mean=mean, weights=weights)
        return lookup

    def _ends(self, lookup: Lookup, offsets: Any, count: int) -> Ids:
        if not torch.is_tensor(offsets) or offsets.dtype not in INTEGERS or offsets.dim() != 1:
            raise lookup.refusal("needs its offsets as a flat tensor of integers")
        # A copy, since the kernels trust them until the backward pass.
        ends = np.append(as_ids(offsets), np.full(int(not self.include_last_offset), count))
        if not ends.size or ends[0] or ends[-1] != count or (ends[1:] < ends[:-1]).any():
            last = "end at" if self.include_last_offset else "stay within"
            raise lookup.refusal(
                f"is given offsets that do not fit its {count} ids. They must start at 0, never fall, "
                f"and {last} {count}"
            )
        return ends


def is_stock(module: torch.nn.Module) -> bool:
    """Whether it is a table whose call runs none of the user's code."""
    own = type(module).forward in (Embedding.forward, EmbeddingBag.forward)
    return own and not has_call_hooks(module)
