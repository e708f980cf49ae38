"""A model's tables in a job: their spec, their initial rows, their gradients and their final rows."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from msgspec.structs import asdict
from torch import nn
from torch.utils.hooks import RemovableHandle

from shoal.checkpoint.parts import WEIGHT, Run
from shoal.checkpoint.tables.fields import IDS, STAMP, fields_of
from shoal.checkpoint.tables.files import file_ranges, write_rows
from shoal.checkpoint.tables.layers import ALL_BUCKETS
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.tensors.floats16 import LARGEST
from shoal.tensors.rows import BUCKETS, Bounds, Rows
from shoal.trainer.embedding.contents import Contents
from shoal.trainer.embedding.table import Link, Table
from shoal.trainer.model.sparse import check_rows, rows_refusal
from shoal.trainer.model.tensors import named_tables
from shoal.trainer.optim.optimizers import Optimizers
from shoal.update_rules.registry import rule_of

_WIDEST_DRAW = 4  # standard deviations


class Tables:
    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self._optimizers, found = optimizers, dict[Table, job_pb2.Table]()
        for name, table in named_tables(model).items():
            if table in found:
                found[table].aliases.append(name)
            else:
                found[table] = _describe(name, table, optimizers)
        self._all, self.described = list(found.items()), list(found.values())
        self._gradients = [table.weight.gradient_of_rows for table in found]
        self._guards: list[RemovableHandle] = []

    def link(self, look_up: Callable[[Sequence[Rows]], bool]) -> None:
        for number, (table, described) in enumerate(self._all):
            if not table._link and table.weight.requires_grad:
                self._guards.append(table.weight.register_hook(partial(_guard, described.name)))  # type: ignore[no-untyped-call]
            bounds = Bounds(described.min_count, described.steps_to_live, described.max_rows)
            table._link = Link(described.name, number, bounds, self._gradients[number], look_up)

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
        for (table, described), gradient in zip(self._all, self._gradients, strict=True):
            if not (summed := gradient.rows()):
                continue
            if not described.HasField("group"):
                group = self._optimizers.group_of(table.weight)  # if so, it was frozen at the start
                options = None if group is None else self._optimizers.groups[group]
                if options and (refusal := rows_refusal(described.name, options, table=True)):
                    raise refusal
                continue
            if 0 < summed.bounds.max_rows < len(summed.ids):
                raise ShoalError(
                    f"The table {described.name!r} has max_rows={described.max_rows}, but one batch "
                    f"has {len(summed.ids)} distinct ids for it. Raise max_rows to many times that."
                )
            rows.append(check_rows(described.name, summed))
        return rows

    def clear(self) -> None:
        for gradient in self._gradients:
            gradient.replace(None)

    def cautions(self) -> Iterator[str]:
        """What a user should hear once."""
        trained = [table for table in self.described if table.HasField("group")]
        if any(rule_of(self._optimizers.groups[table.group]).lazy for table in trained):
            yield (
                "Adam trains tables lazily: a step changes only the rows that its batch has touched, "
                "and their moments and weight decay stand still in between"
            )
        for table in trained:
            if 0 < table.max_rows < BUCKETS:
                yield (
                    f"the table {table.name!r} shares its max_rows among {BUCKETS} buckets of ids, so "
                    f"with only {table.max_rows} some ids can never have a row"
                )

    def initial_runs(self) -> Iterator[Run]:
        for table, described in self._all:
            if table._behind:
                log.warning("%r starts without the rows of the job that was left", described.name)
            metadata = table._contents.metadata.for_new_base()
            metadata.seed = table._contents.seed
            if not self._has_state(table, described):
                metadata.steps, metadata.counts = 0, ()
            yield from metadata.runs(described.name, ALL_BUCKETS)

    def write_initial(self, folder: Location) -> list[job_pb2.RowFile]:
        tables, size = [], 0
        for table, described in self._all:
            fields, contents = fields_of(described, self._optimizers.groups), table._contents
            if not self._has_state(table, described):
                fields = {name: fields[name] for name in (IDS, STAMP, WEIGHT)}
            tables.append(partial(contents.layers(fields).runs, described.name))
            size += sum(s[name].nbytes for s in contents.segments for name in s.keys() & fields)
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
        raise ShoalError(
            f"The table {name!r} must be float32 in a job. Call model.float(), and for smaller rows "
            "give the table a dtype=."
        )
    if _WIDEST_DRAW * table.init_std > LARGEST[dtype := table._stored_dtype]:
        raise ShoalError(
            f"The table {name!r} has init_std={table.init_std:g}, which gives values beyond {dtype}. "
            "Lower it, or give the table a wider dtype."
        )
    group = optimizers.group_of(table.weight)
    if group is not None and (refusal := rows_refusal(name, optimizers.groups[group], table=True)):
        if table.weight.requires_grad:
            raise refusal
        group = None
    return job_pb2.Table(
        name=name,
        dim=table.embedding_dim,
        init_std=table.init_std,
        group=group,
        dtype="" if dtype == "float32" else dtype,
        **asdict(table._bounds(f" of the table {name!r}")),
    )
