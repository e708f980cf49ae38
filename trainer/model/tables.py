"""A model's tables in a job: their spec, their initial rows, their gradients and their final rows."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shoal.checkpoint.parts import WEIGHT, Run
from shoal.checkpoint.tables import ALL_BUCKETS, IDS, counters, file_ranges, write_rows
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError
from shoal.files import Location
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
            if table._behind:
                log.warning("%r starts without the rows of the job that was left", described.name)
            steps = table._contents.steps if self._has_state(table, described) else 0
            yield from counters(described.name, 0, steps, table._contents.seed)

    def write_initial(self, folder: Location) -> list[job_pb2.RowFile]:
        tables, size = [], 0
        for table, described in self._all:
            segments, fields = table._contents.segments, [IDS, WEIGHT]
            if self._has_state(table, described):
                state = group_state(self._optimizers.groups[described.group])
                fields += [field for field in state if all(field in each for each in segments)]
            tables.append(partial(table._layers().runs, described.name, fields))
            size += sum(segment[field].nbytes for segment in segments for field in fields)
        return [
            write_rows(folder, buckets, (run for runs in tables for run in runs(buckets)))
            for buckets in (file_ranges(ALL_BUCKETS, size, size) if tables else ())
        ]

    def load(self, weights: Weights) -> None:
        for table, described in self._all:
            table._take(Contents.mapped(weights.tables[described.name], self._owner(table)))

    def _has_state(self, table: Table, described: job_pb2.Table) -> bool:
        """Whether its rows have the state of the optimizer that is to train them."""
        owner = table._contents.owner
        return bool(described.HasField("group") and owner and owner() is self._owner(table))

    def _owner(self, table: Table) -> torch.optim.Optimizer | None:
        return self._optimizers.owner_of(table.weight)


def _guard(name: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise ShoalError(
            f"The loss uses {name!r}, which is only a placeholder for its table. Leave it out, and "
            "use the rows that the module returns, for a penalty too."
        )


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
