"""A model's tables in a job: their spec, their initial rows, their gradients and their final rows."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.hooks import RemovableHandle

from shoal.checkpoint.parts import STEP, WEIGHT, Run
from shoal.checkpoint.tables import IDS, SEED, rows_of, spans
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.tensors.rows import Ids, Rows, Values
from shoal.trainer.arrays import as_array
from shoal.trainer.embedding.table import Contents, Table
from shoal.trainer.model.sparse import check_rows, rows_refusal
from shoal.trainer.model.tensors import named_tables
from shoal.trainer.optim.optimizers import Optimizers
from shoal.update_rules.registry import group_state


class Tables:
    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self._optimizers, found = optimizers, dict[Table, job_pb2.Table]()
        for name, table in named_tables(model).items():
            if table in found:
                found[table].aliases.append(name)
            else:
                found[table] = _describe(name, table, optimizers)
        self._all, self.described = list(found.items()), list(found.values())
        self._guards: list[RemovableHandle] = []

    def link(self, look_up: Callable[[Rows], bool]) -> None:
        def fetch(number: int, ids: Ids, out: Values) -> bool:
            return look_up(Rows(True, number, ids, out))

        for number, (table, described) in enumerate(self._all):
            if not table._link and table.weight.requires_grad:
                self._guards.append(table.weight.register_hook(partial(_guard, described.name)))  # type: ignore[no-untyped-call]
            table._link = partial(fetch, number)

    def release(self, *, trained: bool) -> None:
        while self._guards:
            self._guards.pop().remove()
        for table, described in self._all:
            table._behind |= trained and bool(table._link) and described.HasField("group")
            table._link = None

    def versions(self) -> list[int]:
        return [id(table._contents) for table, _ in self._all]

    def gradients(self) -> list[torch.Tensor]:
        trained = (table for table, described in self._all if described.HasField("group"))
        return [table.weight.grad for table in trained if table.weight.grad is not None]

    def collect(self) -> list[Rows]:
        rows = []
        for number, (table, described) in enumerate(self._all):
            if (gradient := table.weight.grad) is None:
                continue
            if not described.HasField("group"):
                group = self._optimizers.group_of(table.weight)  # if so, it was frozen at the start
                options = None if group is None else self._optimizers.groups[group]
                if options and (refusal := rows_refusal(described.name, options, table=True)):
                    raise refusal
                continue
            values = as_array(gradient)
            rows.append(check_rows(described.name, Rows(True, number, table._gradient_ids, values)))
        return rows

    def clear(self) -> None:
        for table, _ in self._all:
            table.weight.grad, table._pending, table._gradient_ids = None, [], np.empty(0, np.int64)

    def initial_runs(self) -> Iterator[Run]:
        for table, described in self._all:
            name, contents, optimizer = described.name, table._contents, self._owner(table)
            if table._behind:
                log.warning("%r starts without the rows of the job that was left", name)
            fields, steps = [IDS, WEIGHT], 0
            if described.HasField("group") and contents.owner and contents.owner() is optimizer:
                state = group_state(self._optimizers.groups[described.group])
                fields += [f for f in state if all(f in segment for segment in contents.segments)]
                steps = contents.steps
            yield Run(name, STEP, 0, np.array([steps]))
            yield Run(name, SEED, 0, np.array([contents.seed]))
            count = sum(len(segment[IDS]) for segment in contents.segments)
            chunks = partial(_chunks, contents, described.dim)
            for field in fields:
                yield Run(name, field, 0, rows_of(count, described.dim, field, chunks))

    def load(self, weights: Weights) -> None:
        for table, described in self._all:
            table._take(Contents.mapped(weights.tables[described.name], self._owner(table)))

    def _owner(self, table: Table) -> torch.optim.Optimizer | None:
        return self._optimizers.owner_of(table.weight)


def _guard(name: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise ShoalError(
            f"The loss uses {name!r}, which is only a placeholder for its table. Leave it out, and "
            "use the rows that the module returns, for a penalty too."
        )


def _chunks(contents: Contents, dim: int, field: str) -> Iterator[NDArray[Any]]:
    for segment in contents.segments:
        for span in spans(0, len(segment[field]), dim):
            yield segment[field][span]


def _describe(name: str, table: Table, optimizers: Optimizers) -> job_pb2.Table:
    table._check_placeholder()
    if sys.platform != "linux":
        raise ShoalError(f"The table {name!r} can be trained only on Linux. Use nn.Embedding here.")
    if table.weight.dtype != torch.float32:
        raise ShoalError(f"The table {name!r} must be float32 in a job. Call model.float().")
    group = optimizers.group_of(table.weight)
    if group is not None and (refusal := rows_refusal(name, optimizers.groups[group], table=True)):
        if table.weight.requires_grad:
            raise refusal
        group = None
    return job_pb2.Table(name=name, dim=table.embedding_dim, init_std=table.init_std, group=group)
