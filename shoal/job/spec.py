"""Comparing specs, and what each optimizer's share of one means."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shoal.errors import JobMismatchError, ShoalError
from shoal.proto import job_pb2

_MOST_SHOWN = 5


class Rule(NamedTuple):
    options: tuple[str, ...]  # in the order in which the kernel reads them
    state: tuple[tuple[str, str | None], ...]  # torch's name, and the option that turns it on


_COMMON = ("lr", "weight_decay", "maximize")
RULES = {
    "SGD": Rule(
        (*_COMMON, "momentum", "dampening", "nesterov"), (("momentum_buffer", "momentum"),)
    ),
    # AdamW is Adam with decoupled_weight_decay.
    "Adam": Rule(
        (*_COMMON, "beta1", "beta2", "eps", "amsgrad", "decoupled_weight_decay"),
        (("exp_avg", None), ("exp_avg_sq", None), ("max_exp_avg_sq", "amsgrad")),
    ),
    "Adagrad": Rule((*_COMMON, "lr_decay", "eps", "initial_accumulator_value"), (("sum", None),)),
    "RMSprop": Rule(
        (*_COMMON, "alpha", "eps", "momentum", "centered"),
        (("square_avg", None), ("momentum_buffer", "momentum"), ("grad_avg", "centered")),
    ),
    "SparseAdam": Rule(
        (*_COMMON, "beta1", "beta2", "eps"), (("exp_avg", None), ("exp_avg_sq", None))
    ),
}

ROW_RULES = ("SGD", "Adagrad", "SparseAdam")  # those that can take a gradient of single rows
OPTION_COLUMNS = max(len(rule.options) for rule in RULES.values())


def pack_options(groups: Sequence[job_pb2.Group]) -> bytes:
    """A row of float64 for each group: its rule's options, and then zeros."""
    table = np.zeros((len(groups), OPTION_COLUMNS), "<f8")
    for row, group in zip(table, groups, strict=True):
        values = [group.options[name] for name in RULES[group.optimizer].options]
        row[: len(values)] = values
        if not all(map(math.isfinite, values)):
            names = [
                n for n in RULES[group.optimizer].options if not math.isfinite(group.options[n])
            ]
            raise ShoalError(
                f"The optimizer's {names[0]} is {group.options[names[0]]}. Check its options and "
                "its scheduler."
            )
    return table.tobytes()


def state_names(spec: job_pb2.Spec, tensor: job_pb2.Tensor | job_pb2.Table) -> list[str]:
    """The optimizer state that a tensor has, each of the tensor's own size."""
    if not tensor.HasField("group"):
        return []
    return group_state(spec.groups[tensor.group])


def group_state(group: job_pb2.Group) -> list[str]:
    return [name for name, on in RULES[group.optimizer].state if not on or group.options[on]]


def check_same(job: job_pb2.Spec, ours: job_pb2.Spec) -> None:
    if job == ours:
        return
    theirs, mine = dict(_facts(job)), dict(_facts(ours))
    differences = [
        f"{name} is {theirs.get(name, 'absent')} in the job and {mine.get(name, 'absent')} here"
        for name in theirs | mine
        if theirs.get(name) != mine.get(name)
    ] or ["the model's tensors are in another order"]
    more = len(differences) - _MOST_SHOWN
    raise JobMismatchError(
        f"This trainer's spec differs from the job's: {'; '.join(differences[:_MOST_SHOWN])}"
        f"{f'; and {more} more' if more > 0 else ''}. Use the job's values to join it, or start a "
        "new job with another --job and --dir."
    )


def _facts(spec: job_pb2.Spec) -> Iterator[tuple[str, str]]:
    yield "mode", "'sync'" if spec.batches_per_step else "'async'"
    if spec.batches_per_step:
        yield "batches_per_step", str(spec.batches_per_step)
        yield "threads", str(spec.threads)
        yield "compression", repr(spec.compression or None)
    yield "seed", str(spec.seed)
    if spec.record_epochs:
        yield "MasterClient's epochs", str(spec.record_epochs)
    if spec.HasField("averaging"):
        options = (f"{field.name}={value}" for field, value in spec.averaging.ListFields())
        yield "averaging", f"ModelAverage({', '.join(options)})"
    for name in ("format", "length", "batch_size", "shuffle", "drop_last"):
        yield name, repr(getattr(spec.data, name))
    for name, value in sorted(spec.data.format_options.items()):
        yield f"format option {name}", value
    yield "the number of files", str(len(spec.data.files))
    for number, group in enumerate(spec.groups):
        yield f"the optimizer of group {number}", group.optimizer
        for name, option in sorted(group.options.items()):
            yield f"{name} of group {number}", repr(option)
    for tensor in spec.tensors:
        role = _role(tensor, "as a buffer" if tensor.buffer else "in no optimizer")
        yield f"tensor {tensor.name!r}", f"{tensor.dtype}{list(tensor.shape)} {role}"
    for table in spec.tables:
        form = f"rows of {table.dim} with init_std={table.init_std}"
        yield f"table {table.name!r}", f"{form} {_role(table, 'frozen')}"
    for number, file in enumerate(spec.data.files):
        yield f"file {number + 1}", repr(file)


def _role(held: job_pb2.Tensor | job_pb2.Table, untrained: str) -> str:
    role = f"in group {held.group}" if held.HasField("group") else untrained
    return f"{role}, tied to {list(held.aliases)}" if held.aliases else role
