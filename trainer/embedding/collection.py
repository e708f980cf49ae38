"""Many tables, looked up in one request to each shard."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shoal.errors import ShoalError
from shoal.trainer.embedding.lookups import look_up
from shoal.trainer.embedding.modules import Embedding, EmbeddingBag, is_stock


class EmbeddingCollection(nn.ModuleDict):
    """A ModuleDict of Embeddings and EmbeddingBags. Several names may share one.

    It takes a dict that has, for each name, that table's ids, `(ids, offsets)` or `(ids, offsets,
    weights)`. It returns a dict of what each table gives, in the collection's order.
    """

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if not isinstance(module, Embedding | EmbeddingBag):
            raise ShoalError(
                f"An EmbeddingCollection holds shoal.Embedding and shoal.EmbeddingBag, but {name!r} is "
                f"a {type(module).__module__}.{type(module).__name__}. Keep that beside it."
            )
        try:
            super().add_module(name, module)
        except (KeyError, TypeError) as error:  # such as "items", which a ModuleDict has itself
            raise ShoalError(f"A table cannot be named {name!r}: {error}. Rename it.") from None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        self._check_names(inputs)
        lookups, outputs = {}, {}
        for name, table in self.items():
            assert isinstance(table, Embedding | EmbeddingBag)
            given = inputs[name] if isinstance(inputs[name], tuple | list) else (inputs[name],)
            if not 1 <= len(given) <= 3:
                raise ShoalError(
                    f"The table {name!r} is given {len(given)} things. Give it a tensor of ids, "
                    "(ids, offsets) or (ids, offsets, weights)."
                )
            if is_stock(table):
                lookups[name] = table._lookup(name, *given)
            else:  # the user's own code must run
                outputs[name] = table(*given)
        outputs |= zip(lookups, look_up(list(lookups.values())), strict=True)
        return {name: outputs[name] for name in self}

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        if not isinstance(inputs, Mapping):
            raise ShoalError(
                f"An EmbeddingCollection takes a dict from its tables' names to ids, not a "
                f"{type(inputs).__name__}."
            )
        if inputs.keys() != self.keys():
            missing = [f"no ids for its table {name!r}" for name in self if name not in inputs]
            unknown = [
                f"ids for {name!r}, which is not in it" for name in inputs if name not in self
            ]
            raise ShoalError(
                f"The EmbeddingCollection is given {', and '.join(missing[:3] + unknown[:3])}. Give "
                "it an entry for each of its tables, and no other."
            )
