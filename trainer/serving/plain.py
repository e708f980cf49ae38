"""`shoal.to_torch`: a model whose tables are made of torch's own classes.

Those are GraphModules, which a pickle holds as code. So they load where Shoal is not installed.
"""

import copy
from collections.abc import Callable
from operator import add, getitem
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables.fields import IDS
from shoal.errors import ShoalError
from shoal.trainer.embedding.collection import EmbeddingCollection
from shoal.trainer.embedding.modules import Embedding, EmbeddingBag, is_stock
from shoal.trainer.embedding.table import Table
from shoal.trainer.model.tensors import unwrapped
from shoal.trainer.private_apis import has_call_hooks


def to_torch(model: nn.Module, *, unseen: str = "zeros") -> nn.Module:
    """A copy of the model with no class of Shoal's in it, for torch.export, ONNX or torch.save.

    Args:
        unseen: The row of an id that a table lacks: "zeros", or the "mean" of its rows.
    """
    if unseen not in ("zeros", "mean"):
        raise ShoalError(f"unseen must be 'zeros' or 'mean', not {unseen!r}.")
    model, plain = unwrapped(model), dict[int, Any]()
    named = [(n, m) for n, m in model.named_modules() if isinstance(m, Table | EmbeddingCollection)]
    for name, module in named:
        stock = type(module).forward is EmbeddingCollection.forward and not has_call_hooks(module)
        if not (stock or is_stock(module)):
            raise ShoalError(
                f"to_torch cannot keep the hooks or the own forward() of {name or 'the model'!r}. Put "
                "that code in a module around it."
            )
        if isinstance(module, Embedding | EmbeddingBag):
            plain[id(module)] = _table(module, unseen)
    for _, module in named:
        if isinstance(module, EmbeddingCollection):
            plain[id(module)] = _collection({n: plain[id(table)] for n, table in module.items()})
    return copy.deepcopy(model, plain)  # which takes those for copies that it has made


class _Rows(nn.Module):
    """To be traced. Its weight has the rows in order of id, an unseen id's, and one of zeros."""

    ids: torch.Tensor
    weight: torch.Tensor

    def __init__(self, table: Table, unseen: str) -> None:
        super().__init__()
        state, self._padding = table.state_dict(), table.padding_idx
        ids, order = state[IDS].sort()
        self._count = count = len(ids)
        weight = torch.zeros(count + 2, table.embedding_dim)
        weight[:count] = state[WEIGHT][order]
        if unseen == "mean" and count:
            weight[count] = weight[:count].mean(0)
        device = table.weight.device
        self.register_buffer("ids", (ids if count else ids.new_zeros(1)).to(device))
        self.weight = nn.Parameter(weight.to(table.weight), requires_grad=False)

    def _places(self, input: torch.Tensor) -> torch.Tensor:
        """A binary search, written out since ONNX has none."""
        wanted, left = input.long(), self._count
        low = torch.zeros_like(wanted)
        while left > 1:
            middle, left = low + left // 2, left - left // 2
            low = torch.where(torch.take(self.ids, middle) <= wanted, middle, low)
        places = torch.where(torch.take(self.ids, low) == wanted, low, self._count)
        if self._padding is None:
            return places
        return torch.where(wanted == self._padding, self._count + 1, places)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.embedding(self._places(input), self.weight)


class _Bags(_Rows):
    def __init__(self, table: EmbeddingBag, unseen: str) -> None:
        super().__init__(table, unseen)
        self._mode, self._last = table.mode, table.include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return functional.embedding_bag(
            self._places(input),
            self.weight,
            offsets,
            mode=self._mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self._last,
            padding_idx=None if self._padding is None else self._count + 1,
        )


def _table(table: Embedding | EmbeddingBag, unseen: str) -> fx.GraphModule:
    rows = _Bags(table, unseen) if isinstance(table, EmbeddingBag) else _Rows(table, unseen)
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    module = fx.GraphModule(rows, tracer.trace(rows), type(table).__name__)
    vars(module)["embedding_dim"] = table.embedding_dim
    return module.train(table.training)


def _collection(tables: dict[str, fx.GraphModule]) -> nn.ModuleDict:
    def call(function: Callable[..., Any], *arguments: Any) -> fx.Node:
        node = graph.call_function(function, arguments)
        # Unpickling traces the graph again, and must not run these on its stand-ins.
        node.meta["is_wrapped"] = function in (dict, hasattr, list)
        return node

    graph, outputs = fx.Graph(), {}
    inputs = graph.placeholder("inputs")
    for number, (name, table) in enumerate(tables.items()):
        # A graph has no `if`. This makes a list of a tensor, and of a tuple.
        entry = call(getitem, inputs, name)
        entry = call(
            getitem, call(dict, [(True, [entry]), (False, entry)]), call(hasattr, entry, "shape")
        )
        padded, count = (
            call(add, call(list, entry), [None, None]),
            len(table.graph.find_nodes(op="placeholder")),
        )
        outputs[name] = graph.call_module(
            str(number), tuple(call(getitem, padded, n) for n in range(count))
        )
    graph.output(outputs)
    collection, root = nn.ModuleDict(tables), nn.ModuleList(tables.values())
    vars(collection)["forward"] = fx.GraphModule(root, graph, "EmbeddingCollection").forward
    return collection
