"""The optimizers that shards can run, and what a spec's group of one means."""

import math
from collections.abc import Sequence

import numpy as np

from shoal.errors import ShoalError
from shoal.proto.job_pb2 import Group, Spec, Table, Tensor
from shoal.update_rules import adagrad, adam, rmsprop, sgd, sparse_adam
from shoal.update_rules.rule import COMMON_OPTIONS, Rule

_ALL = (sgd.RULE, adam.RULE, adagrad.RULE, rmsprop.RULE, sparse_adam.RULE)
RULES = {rule.name: rule for rule in _ALL}


def rule_of(group: Group) -> Rule:
    return RULES[group.optimizer]


def option_names(rule: Rule) -> tuple[str, ...]:
    """In the order in which its kernels read them."""
    return COMMON_OPTIONS + rule.options


OPTION_COLUMNS = max(len(option_names(rule)) for rule in RULES.values())


def pack_options(groups: Sequence[Group]) -> bytes:
    """A row of float64 for each group: its rule's options, and then zeros."""
    packed = np.zeros((len(groups), OPTION_COLUMNS), "<f8")
    for row, group in zip(packed, groups, strict=True):
        for column, name in enumerate(option_names(rule_of(group))):
            row[column] = value = group.options[name]
            if not math.isfinite(value):
                raise ShoalError(
                    f"The optimizer's {name} is {value}. Check its options and its scheduler."
                )
    return packed.tobytes()


def group_state(group: Group) -> list[str]:
    """The optimizer state that each of its tensors has, each of the tensor's own size."""
    return [name for name, on in rule_of(group).state.items() if not on or group.options[on]]


def state_names(spec: Spec, tensor: Tensor | Table) -> list[str]:
    return group_state(spec.groups[tensor.group]) if tensor.HasField("group") else []


def moves_all_rows(group: Group) -> str | None:
    """The option that makes the group need a whole gradient, if one does."""
    return next((name for name in rule_of(group).moves_all_rows if group.options[name]), None)


def why_no_rows(group: Group, *, table: bool) -> str:
    """What keeps the group from taking a sparse gradient, or "". A table's cannot be made whole."""
    if not rule_of(group).update_row:
        return group.optimizer
    option = "weight_decay" if group.options["weight_decay"] else table and moves_all_rows(group)
    return f"{group.optimizer} with {option}" if option else ""
