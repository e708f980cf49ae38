"""torchmetrics objects, whose states are made in many trainers and merged in one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shoal.errors import ShoalError
from shoal.trainer.model.tensors import comes_from
from shoal.trainer.private_apis import mark_updated, reduction_of

_METRIC = "torchmetrics.metric"
_MOST_VALUES = 1000  # of one metric
_MERGES_ONLY_TWO = "NormalizedRootMeanSquaredError"
_FOLDS = {"dim_zero_sum": "sum:", "dim_zero_max": "max:", "dim_zero_min": "min:"}
_TO_PROBABILITIES = {
    functional.binary_cross_entropy_with_logits: torch.sigmoid,
    functional.cross_entropy: lambda logits: logits.softmax(min(1, logits.dim() - 1)),
}


class _Logits(TorchFunctionMode):
    """Notes what a loss takes for logits. torchmetrics would guess, batch by batch, by their range."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[tuple[torch.Tensor, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TO_PROBABILITIES:
            self._seen.append((args[0], _TO_PROBABILITIES[func]))
        return func(*args, **kwargs or {})

    def resolved(self, outputs: Any) -> Any:
        """As probabilities, if they are logits."""
        for logits, convert in self._seen if torch.is_tensor(outputs) else ():
            if torch.equal(logits.flatten().double(), outputs.flatten().double()):
                return convert(logits.float()).reshape(outputs.shape)
        return outputs


class Metrics:
    def __init__(self, given: Any, device: torch.device) -> None:
        self._given = {} if given is None else given
        if not hasattr(self._given, "items"):
            listed = given if isinstance(given, Sequence) else [given]
            self._given = {type(metric).__name__: metric for metric in listed}
            if len(self._given) < len(listed):
                raise ShoalError("Two metrics are of one class. Pass a dict, to name each.")
        self.carried: list[Any] = []
        self.logged: dict[str, int] = {}
        self._collections: list[Any] = [self._given]
        self._logits = _Logits()
        self._named = dict(self._given.items())
        for name, metric in self._named.items():
            if not isinstance(name, str) or not comes_from(metric, _METRIC) or name == "loss":
                raise ShoalError(
                    f"metrics must map names other than 'loss' to torchmetrics.Metric objects, unlike "
                    f"{name!r}: {metric!r}. For a plain mean, call trainer.log() in step_fn."
                )
            metric.to(device)

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def carry(self, model: nn.Module) -> None:
        """Merge the states of the model's own metrics too. Its steps update them."""
        self.carried = self._parts_of(model)
        self._collections += [
            m for m in model.modules() if comes_from(m, "torchmetrics.collections")
        ]

    def note_logged(self, name: str, metric: Any) -> None:
        """Have one of those computed under this name."""
        places = [at for at, carried in enumerate(self.carried) if carried is metric]
        if not places:
            raise ShoalError(
                f"The metric {name!r} is not the module's. Make it an attribute in __init__."
            )
        self.logged[name] = places[0]

    def reset(self) -> None:
        for metric in (*self._named.values(), *self.carried):
            metric.reset()

    def watching_loss(self) -> AbstractContextManager[object]:
        """For the batch whose outputs `update` gets next."""
        self._logits = _Logits()
        return self._logits if any(map(_classifies, self._named.values())) else nullcontext()

    def update(self, arguments: tuple[Any, ...]) -> None:
        for metric in self._named.values() if arguments else ():
            if _classifies(metric):
                metric.update(*_with_labels((self._logits.resolved(arguments[0]), *arguments[1:])))
            else:
                metric.update(*arguments)

    def pack(self, *, for_shard: bool = False) -> bytes:
        """The states, keyed by part, name and, in a list, position. A shard needs to know more."""
        for collection in self._collections:
            list(collection.items())  # a MetricCollection shares its states only when it is read
        tensors = {}
        for number, part in enumerate(self._parts()):
            for name, state in part.metric_state.items() if part.update_called else ():
                for at, item in enumerate(state) if isinstance(state, list) else [("", state)]:
                    if not isinstance(item, torch.Tensor):
                        raise ShoalError(
                            f"The state {name!r} of {type(part).__name__} holds a "
                            f"{type(item).__name__}, but only tensors can be merged. Use another metric."
                        )
                    fold = for_shard and at == "" and _fold_of(part, name)
                    kept = item.float() if for_shard and item.dtype == torch.bfloat16 else item
                    key = f"{fold or ''}{number}:{name}:{at}"
                    tensors[key] = kept.detach().cpu().contiguous().clone()
        return safetensors.torch.save(tensors) if tensors else b""

    def merge(self, packed: Sequence[bytes], logged: Mapping[str, int]) -> dict[str, float]:
        """Give the metrics the states of all tasks, in order, and compute them."""
        self.reset()
        found: dict[tuple[int, str], list[torch.Tensor]] = defaultdict(list)
        for tensors in map(safetensors.torch.load, filter(None, packed)):
            for key in sorted(tensors, key=lambda key: int(key.rpartition(":")[2] or 0)):
                number, name = re.sub("^[a-z]+:", "", key).rpartition(":")[0].split(":", 1)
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
        for name, metric in (
            self._named | {n: self.carried[at] for n, at in sorted(logged.items())}
        ).items():
            if not any(part.update_called for part in self._parts_of(metric)):
                raise ShoalError(
                    f"The metric {name!r} got no data in validation. Have step_fn return "
                    "(loss, predictions, targets), or update the metric itself."
                )
            if type(metric).__name__ == _MERGES_ONLY_TWO and any(
                len(items) > 2 for (place, _), items in found.items() if parts[place] is metric
            ):
                raise ShoalError(
                    f"torchmetrics cannot merge the metric {name!r} from more than two tasks. Use "
                    "MeanSquaredError(squared=False), and divide by the targets' mean or range."
                )
            mark_updated(metric)
            values.update(flattened(name, metric.compute()))
        return values

    def _parts(self) -> list[Any]:
        return [
            part for metric in self._named.values() for part in self._parts_of(metric)
        ] + self.carried

    def _parts_of(self, metric: Any) -> list[Any]:
        """A wrapper keeps its states in the metrics inside it."""
        return [module for module in metric.modules() if comes_from(module, _METRIC)]


def _classifies(metric: Any) -> bool:
    return comes_from(metric, "torchmetrics.classification")


def _fold_of(part: Any, state: str) -> str | None:
    return _FOLDS.get(getattr(reduction_of(part, state), "__name__", ""))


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


def flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flattened(f"{name}_{key}", item)
    elif isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1):
        yield name, float(value)
    elif torch.is_tensor(value) and value.numel() <= _MOST_VALUES:
        yield from flattened(name, dict(enumerate(value)))
    else:
        raise ShoalError(
            f"The metric {name!r} gives neither a number nor a tensor or dict of up to {_MOST_VALUES}. "
            "Use one that does."
        )
