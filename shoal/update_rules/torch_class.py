"""Runs an optimizer that has no kernel as its own class. Only this makes a shard import torch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from shoal.errors import ShoalError
from shoal.proto.job_pb2 import Group
from shoal.update_rules.plain_values import from_plain, to_plain
from shoal.update_rules.registry import CLASS_STATE, STOCK_PREFIX, class_options
from shoal.update_rules.rule import Floats

_KEEP_IN_STATE = "Have it keep that in self.state[parameter], as tensors or plain values."

_STATES_OWN = ("params", "state", "param_groups", "_opt_called")  # schedulers set the last

Fields = Mapping[str, NDArray[Any]]


def stock_class(name: str) -> type[Optimizer] | None:
    found = vars(torch.optim).get(name.removeprefix(STOCK_PREFIX))
    return found if isinstance(found, type) and issubclass(found, Optimizer) else None


def pack_state(state: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    fields: dict[str, NDArray[Any]] = {}

    def take(value: Any) -> list[Any]:
        if not torch.is_tensor(value) or value.layout != torch.strided:
            raise ShoalError(
                f"An optimizer's state has a {type(value).__name__}, which cannot be saved. "
                f"{_KEEP_IN_STATE}"
            )
        field = f"{CLASS_STATE}{len(fields)}"
        fields[field] = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return [field, str(value.dtype).removeprefix("torch."), list(value.shape)]

    text = json.dumps(to_plain(dict(state), take)).encode()
    return fields | {CLASS_STATE: np.frombuffer(text, np.uint8)} if state else {}


def unpack_state(fields: Fields, parameter: torch.Tensor) -> dict[str, Any]:
    def restore(described: list[Any]) -> torch.Tensor:
        field, dtype, shape = described
        tensor = torch.empty(shape, dtype=vars(torch)[dtype])
        tensor.view(-1).view(torch.uint8).numpy()[:] = fields[field]
        return tensor.to(parameter.device) if shape else tensor  # torch counts steps on the CPU

    return (
        from_plain(json.loads(fields[CLASS_STATE].tobytes()), restore)
        if CLASS_STATE in fields
        else {}
    )


class ClassInstance:
    """It is built as unpickling would, since a constructor's arguments cannot be known."""

    def __init__(
        self, kind: type[Optimizer], groups: Sequence[tuple[Group, Sequence[Floats]]]
    ) -> None:
        """It updates each group's weights where they lie."""
        held = [[torch.nn.Parameter(torch.from_numpy(w)) for w in weights] for _, weights in groups]
        self._parameters = [parameter for parameters in held for parameter in parameters]
        self._homes = [parameter.data for parameter in self._parameters]
        options = [class_options(group.arguments) for group, _ in groups]
        self._optimizer = optimizer = kind.__new__(kind)
        vars(optimizer).update(class_options(groups[0][0].attributes))
        param_groups = [o | {"params": p} for o, p in zip(options, held, strict=True)]
        Optimizer.__init__(optimizer, param_groups, options[0])

    def load(self, states: Sequence[Fields]) -> None:
        for parameter, fields in zip(self._parameters, states, strict=True):
            if state := unpack_state(fields, parameter):
                self._optimizer.state[parameter] = state

    def states(self) -> Iterator[Fields]:
        return (pack_state(self._optimizer.state.get(p, {})) for p in self._parameters)

    def step(
        self,
        gradients: Sequence[Floats | None],
        divisor: float,
        arguments: Sequence[str],
        seed: int,
    ) -> None:
        optimizer = self._optimizer
        for group, text in zip(optimizer.param_groups, arguments, strict=True):
            group.update(class_options(text))
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is not None:
                parameter.grad = torch.from_numpy(gradient).view_as(parameter) / divisor
        with torch.random.fork_rng([]), keeping_to_its_state(optimizer):
            torch.default_generator.manual_seed(seed)
            optimizer.step()
        for parameter, home in zip(self._parameters, self._homes, strict=True):
            parameter.grad = None
            if parameter.data_ptr() != home.data_ptr():  # it has assigned to .data
                parameter.data = home.copy_(parameter.data)


@contextmanager
def keeping_to_its_state(optimizer: Optimizer) -> Iterator[None]:
    """Around a step. Raises ShoalError if that changes what no checkpoint would hold."""
    before = _outside_state(optimizer)
    yield
    for old, new in zip(before, _outside_state(optimizer), strict=True):
        if changed := [key for key in new if new[key] != old.get(key)]:
            raise ShoalError(
                f"{type(optimizer).__name__}.step() changes {changed[0]!r}, which is not part of any "
                f"parameter's state and so would be lost with a process. {_KEEP_IN_STATE}"
            )


def _outside_state(optimizer: Optimizer) -> list[dict[str, Any]]:
    strays = {f"state[{k!r}]": k for k in optimizer.state if not torch.is_tensor(k)}
    owners = (*optimizer.param_groups, vars(optimizer), strays)
    return [
        {k: to_plain(v, id) for k, v in each.items() if k not in _STATES_OWN} for each in owners
    ]
