"""Describes an optimizer that has no kernel, so that a shard can rebuild it from its class."""

import inspect
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from shoal.errors import ShoalError
from shoal.proto.job_pb2 import Group
from shoal.trainer.failures import summary
from shoal.trainer.private_apis import own_attributes
from shoal.update_rules.allowed import class_name
from shoal.update_rules.plain_values import to_plain
from shoal.update_rules.registry import STOCK_PREFIX
from shoal.update_rules.torch_class import ClassInstance, stock_class

# These choose among torch's implementations of the same update.
SAME_MATHS = ("foreach", "fused", "capturable")


def is_stock(optimizer: Optimizer) -> bool:
    """Each of torch's own updates every tensor by itself. Another class may not."""
    return stock_class(type(optimizer).__name__) is type(optimizer)


def describe_class(optimizer: Optimizer, group: Mapping[str, Any], instance: int) -> Group:
    kind, stock = type(optimizer), is_stock(optimizer)
    keys = optimizer.defaults.keys() if stock else group.keys() - {"params", "param_names"}
    options = {key: False if key in SAME_MATHS else group[key] for key in keys}
    return Group(
        optimizer=STOCK_PREFIX + kind.__name__ if stock else class_name(kind),
        arguments=_as_json(kind, options),
        attributes=_as_json(kind, own_attributes(optimizer)),
        instance=instance,
    )


def refuse_closure(optimizer: Optimizer) -> None:
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError:
        raise ShoalError(
            f"{type(optimizer).__name__}.step() needs a closure that runs the model again, but the "
            "shards have only gradients. Use an optimizer that needs none, such as AdamW."
        ) from None


def try_step(kind: type[Optimizer], groups: Sequence[tuple[Group, Sequence[torch.Tensor]]]) -> None:
    """Step a copy of each group's smallest tensor as a shard would, to fail before the job."""
    smallest = [(group, sorted(held, key=torch.numel)[:1]) for group, held in groups]
    copies = [(group, [t.numpy(force=True).copy() for t in held]) for group, held in smallest]
    gradients = [np.ones_like(weights) for _, held in copies for weights in held]
    try:
        trial = ClassInstance(kind, copies)
        trial.step(gradients, 1.0, [group.arguments for group, _ in groups], seed=0)
        list(trial.states())
    except ShoalError:
        raise
    except Exception as error:
        raise ShoalError(
            f"The shards cannot run {kind.__name__}: its step() raises {summary(error)}. It must "
            "need only its parameters, their gradients, its options and its state."
        ) from error


def _as_json(kind: type, values: Mapping[str, Any]) -> str:
    def refuse(name: str, value: Any) -> None:
        raise ShoalError(
            f"{kind.__name__}'s {name!r} holds a {type(value).__name__}, which cannot be sent to "
            "the shards. Keep only numbers, text, and lists or dicts of them there."
        )

    plain = {name: number_of(values[name]) for name in sorted(values)}
    for name, value in plain.items():
        to_plain(value, partial(refuse, name))
    return json.dumps(to_plain(plain, repr))


def number_of(value: Any) -> Any:
    """torch takes a tensor for a rate, and a scheduler may give numpy's numbers."""
    return (
        value.item() if isinstance(value, torch.Tensor | np.generic) and not value.ndim else value
    )
