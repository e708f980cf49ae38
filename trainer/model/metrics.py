"""torchmetrics objects, whose states are made in many trainers and merged in one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch

from shoal.errors import ShoalError
from shoal.trainer.private_apis import mark_updated, reduction_of

_MOST_VALUES = 1000  # of one metric
_MERGES_ONLY_TWO = "NormalizedRootMeanSquaredError"


class Metrics:
    def __init__(self, given: Any, device: torch.device) -> None:
        self._given = {} if given is None else given
        if given is not None:
            import torchmetrics  # here, because it takes seconds

            self._kind = torchmetrics.Metric
            if not hasattr(given, "items"):
                listed = given if isinstance(given, Sequence) else [given]
                self._given = {type(metric).__name__: metric for metric in listed}
                if len(self._given) < len(listed):
                    raise ShoalError("Two metrics are of one class. Pass a dict, to name each.")
        self._named = dict(self._given.items())
        for name, metric in self._named.items():
            if not isinstance(name, str) or not isinstance(metric, self._kind) or name == "loss":
                raise ShoalError(
                    f"metrics must map names other than 'loss' to torchmetrics.Metric objects, unlike "
                    f"{name!r}: {metric!r}. For a plain mean, call trainer.log() in step_fn."
                )
            metric.to(device)

    def reset(self) -> None:
        for metric in self._named.values():
            metric.reset()

    def update(self, arguments: tuple[Any, ...]) -> None:
        for metric in self._named.values() if arguments else ():
            classifies = type(metric).__module__.startswith("torchmetrics.classification")
            metric.update(*(_with_labels(arguments) if classifies else arguments))

    def pack(self) -> bytes:
        """The states, keyed by part, name and, in a list, position."""
        list(self._given.items())  # a MetricCollection shares its states only when it is read
        tensors = {}
        for number, part in enumerate(self._parts()):
            for name, state in part.metric_state.items() if part.update_called else ():
                for at, item in enumerate(state) if isinstance(state, list) else [("", state)]:
                    if not isinstance(item, torch.Tensor):
                        raise ShoalError(
                            f"The state {name!r} of {type(part).__name__} holds a "
                            f"{type(item).__name__}, but only tensors can be merged. Use another metric."
                        )
                    tensors[f"{number}:{name}:{at}"] = item.detach().cpu().contiguous().clone()
        return safetensors.torch.save(tensors) if tensors else b""

    def merge(self, packed: Sequence[bytes]) -> dict[str, float]:
        """Give the metrics the states of all tasks, in order, and compute them."""
        self.reset()
        found: dict[tuple[int, str], list[torch.Tensor]] = defaultdict(list)
        for tensors in map(safetensors.torch.load, filter(None, packed)):
            for key in sorted(tensors, key=lambda key: int(key.rpartition(":")[2] or 0)):
                number, name = key.rpartition(":")[0].split(":", 1)
                found[int(number), name].append(tensors[key])
        parts = self._parts()
        for (place, name), items in found.items():
            part = parts[place]
            state: Any = [item.to(part.device) for item in items]
            if not isinstance(getattr(part, name), list):
                state = _reduced(state, reduction_of(part, name))
            setattr(part, name, state)
            mark_updated(part)
        values: dict[str, float] = {}
        for name, metric in self._named.items():
            if not any(part.update_called for part in self._parts_of(metric)):
                raise ShoalError(
                    f"The metric {name!r} got no data in validation. Have step_fn return "
                    "(loss, predictions, targets), or update the metric itself."
                )
            if type(metric).__name__ == _MERGES_ONLY_TWO and sum(map(bool, packed)) > 2:
                raise ShoalError(
                    f"torchmetrics cannot merge the metric {name!r} from more than two tasks. Use "
                    "MeanSquaredError(squared=False), and divide by the targets' mean or range."
                )
            mark_updated(metric)
            values.update(_flattened(name, metric.compute()))
        return values

    def _parts(self) -> list[Any]:
        return [part for metric in self._named.values() for part in self._parts_of(metric)]

    def _parts_of(self, metric: Any) -> list[Any]:
        """A wrapper keeps its states in the metrics inside it."""
        return [module for module in metric.modules() if isinstance(module, self._kind)]


def _reduced(states: list[torch.Tensor], reduction: Any) -> torch.Tensor:
    """As torchmetrics merges the states of several processes."""
    if getattr(reduction, "__name__", "") == "dim_zero_cat":
        return torch.cat([torch.atleast_1d(state) for state in states])
    stacked = torch.stack(torch.broadcast_tensors(*states))
    return reduction(stacked) if reduction else stacked


def _with_labels(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Binary losses want their targets as floats, and classification metrics as integers."""
    *first, targets = arguments
    floating = first and torch.is_tensor(targets) and targets.is_floating_point()
    return (*first, targets.long()) if floating and not targets.frac().any() else arguments


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(f"{name}_{key}", item)
    elif isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1):
        yield name, float(value)
    elif torch.is_tensor(value) and value.numel() <= _MOST_VALUES:
        yield from _flattened(name, dict(enumerate(value)))
    else:
        raise ShoalError(
            f"The metric {name!r} gives neither a number nor a tensor or dict of up to {_MOST_VALUES}. "
            "Use one that does."
        )
