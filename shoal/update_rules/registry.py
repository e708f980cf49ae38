"""The optimizers that shards can run, and what a spec's group of one means."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.proto.job_pb2 import Group, Spec, Table, Tensor
from shoal.update_rules import adagrad, adam, ftrl, rmsprop, row_wise_adagrad, sgd, sparse_adam
from shoal.update_rules.plain_values import from_plain, to_plain
from shoal.update_rules.rule import COMMON_OPTIONS, Options, Rule

_MODULES = sgd, adam, adagrad, rmsprop, sparse_adam, row_wise_adagrad, ftrl
RULES: dict[str, Rule] = {module.RULE.name: module.RULE for module in _MODULES}
STOCK_PREFIX = "torch.optim."
# A class's state is stored as bytes: JSON in this field, and each tensor in it in a numbered one.
CLASS_STATE = "state"
_NO_KERNEL = Rule(name="", options=(), state={})


class StepOptions(NamedTuple):
    kernels: Options  # a row for each group
    classes: dict[int, str]  # by group, as in its `arguments`


def is_class(group: Group) -> bool:
    """Whether the shards run the optimizer's own class, and not a kernel."""
    return bool(group.arguments)


def rule_of(group: Group) -> Rule:
    return _NO_KERNEL if is_class(group) else RULES[group.optimizer]


def class_options(text: str) -> dict[str, Any]:
    return dict(from_plain(json.loads(text)))


def with_rate_share(text: str, share: float) -> str:
    """A class's options, if they have a rate."""
    options = class_options(text)
    if not isinstance(rate := options.get("lr"), int | float):
        return text
    return json.dumps(to_plain(options | {"lr": rate * share}, lambda same: same))


def tunable_options(group: Group) -> dict[str, Any]:
    """Those that a job may go on with another value of."""
    if is_class(group):
        return {k: v for k, v in class_options(group.arguments).items() if _are_numbers(v)}
    return {k: v for k, v in group.options.items() if k not in ("maximize", *rule_of(group).fixed)}


def fixed_options(group: Group) -> dict[str, Any]:
    options = dict(group.options)
    if is_class(group):
        options = class_options(group.attributes) | class_options(group.arguments)
    return {name: options[name] for name in options.keys() - tunable_options(group).keys()}


def _are_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_are_numbers, value))
    return isinstance(value, int | float) and not isinstance(value, bool)


def option_names(rule: Rule) -> tuple[str, ...]:
    """In the order in which its kernels read them."""
    return COMMON_OPTIONS + rule.options


OPTION_COLUMNS = max(len(option_names(rule)) for rule in RULES.values())


def pack_options(groups: Sequence[Group]) -> bytes:
    """A row of float64 for each group, with its kernel's options, and a line for each class's."""
    packed = np.zeros((len(groups), OPTION_COLUMNS), "<f8")
    for row, group in zip(packed, groups, strict=True):
        for column, name in enumerate(() if is_class(group) else option_names(rule_of(group))):
            row[column] = value = group.options[name]
            if not math.isfinite(value):
                raise ShoalError(
                    f"The optimizer's {name} is {value}. Check its options and its scheduler."
                )
    return packed.tobytes() + "\n".join(g.arguments for g in groups if is_class(g)).encode()


def unpack_options(packed: bytes, groups: Sequence[Group]) -> StepOptions:
    """Raises ValueError unless they are those of such groups."""
    rows = np.frombuffer(packed, "<f8", len(groups) * OPTION_COLUMNS)
    if not np.isfinite(rows).all():
        raise ValueError("an option is not finite")
    classes = [number for number, group in enumerate(groups) if is_class(group)]
    arguments = zip(classes, packed[rows.nbytes :].decode().splitlines(), strict=True)
    return StepOptions(rows.reshape(-1, OPTION_COLUMNS).copy(), dict(arguments))


def group_state(group: Group) -> list[str]:
    """The optimizer state that each of its tensors has."""
    return [name for name, on in rule_of(group).state.items() if not on or group.options[on]]


def state_names(spec: Spec, tensor: Tensor | Table) -> list[str]:
    return group_state(spec.groups[tensor.group]) if tensor.HasField("group") else []


def moves_all_rows(group: Group) -> str | None:
    """The option that makes the group need a whole gradient, if one does."""
    return next((name for name in rule_of(group).moves_all_rows if group.options[name]), None)


def why_no_rows(group: Group, *, table: bool) -> str:
    """What keeps the group from taking a sparse gradient, or "". A table's cannot be made whole."""
    if not (rule := rule_of(group)).update_row or (rule.lazy and not table):
        return group.optimizer
    option = table and moves_all_rows(group)
    return f"{group.optimizer} with {option}" if option else ""
