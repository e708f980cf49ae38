"""What Embedding and EmbeddingBag share: a table's rows outside a job, and its place in one."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables import IDS, SEED, Layer, Layers, Segment, StoredTable, keys, spans
from shoal.errors import ShoalError, real_number, whole_number
from shoal.tensors.rows import Ids, Values

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

# Fills in the rows of some distinct ids. False if the shards were lost.
Link = Callable[[Ids, Values], bool]


@dataclass(frozen=True)
class Contents:
    """A table's rows in this process, which are never written to."""

    seed: int
    segments: list[Segment] = field(
        default_factory=list
    )  # none is empty, and the first with an id counts
    # The optimizer that the segments' state belongs to, and its steps.
    owner: Callable[[], Optimizer | None] | None = None
    steps: int = 0

    @classmethod
    def mapped(cls, stored: StoredTable, owner: Optimizer | None) -> "Contents":
        return cls(
            stored.seed, stored.mapped(), weakref.ref(owner) if owner else None, stored.steps
        )

    def __deepcopy__(self, memo: object) -> "Contents":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Contents, (self.seed, [{f: s[f] for f in (IDS, WEIGHT)} for s in self.segments])


class _Placeholder(nn.Parameter):
    """Its gradient has the batch's rows, which torch would not let anyone assign."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "grad" and value is not None:
            rows, value = value.detach(), torch.empty_like(self)
            super().__setattr__(name, value)
            value.data = rows
        else:
            super().__setattr__(name, value)


class Table(nn.Module):
    def __init__(self, embedding_dim: int, init_std: float, padding_idx: int | None) -> None:
        super().__init__()
        self.embedding_dim = whole_number("embedding_dim", embedding_dim, 1, 1 << 20)
        self.init_std = real_number("init_std", init_std, 0)
        if padding_idx is not None:
            padding_idx = whole_number("padding_idx", padding_idx, -(2**63), 2**63 - 1)
        self.padding_idx = padding_idx
        self.weight = _Placeholder(torch.empty(0, self.embedding_dim))
        self._contents = Contents(int(torch.randint(2**62, (), device="cpu")))
        self._link: Link | None = None  # in a job
        self._behind = False  # a job has trained it, and was left before its end
        # The ids of the rows in weight.grad, and gradients that are yet to be added to those.
        self._gradient_ids = np.empty(0, np.int64)
        self._pending: list[tuple[Ids, Values, float]] = []

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.embedding_dim}{padding}"

    def __getstate__(self) -> Any:
        self._check_here()
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight.__class__ = _Placeholder  # pickle has made it a plain Parameter

    def _check_placeholder(self) -> None:
        if len(self.weight):
            raise ShoalError(
                "A table's weight is only a placeholder, so rows that are put there would be "
                "ignored. Build the table with from_pretrained."
            )

    def _layers(self) -> Layers:
        return Layers(list(map(Layer, self._contents.segments)), self.embedding_dim)

    def _take(self, contents: Contents) -> None:
        self._contents, self._behind = contents, False

    def _check_outside_job(self) -> None:
        if self._link:
            raise ShoalError(
                "A table's rows are on the shards while its job runs, so it cannot be saved, copied "
                "or loaded here. Use trainer.save_checkpoint() or ModelCheckpoint."
            )

    def _check_here(self) -> None:
        self._check_outside_job()
        if self._behind:
            raise ShoalError(
                "This trainer left its job before the end, so it lacks the table's trained rows. "
                "Call shoal.load(model, DIR), or end the job with trainer.should_stop = True."
            )

    def _contents_of(self, given: Mapping[str, Any], name: str, *, copy: bool) -> Contents:
        """From a weight of the right width, and perhaps ids and a seed. Without ids, rows count from 0."""
        weight = given[WEIGHT].detach()
        ids = torch.as_tensor(given[IDS]) if IDS in given else torch.arange(len(weight))
        if ids.dtype not in INTEGERS or ids.shape != weight.shape[:1]:
            raise ShoalError(
                f"The table {name} needs an integer id for each of its {len(weight)} rows, not "
                f"{ids.dtype} of shape {list(ids.shape)}. For strings, use shoal.hash_ids."
            )
        segment = {IDS: ids.cpu().long().numpy(), WEIGHT: weight.cpu().float().numpy()}
        if copy or not _in_order(segment[IDS]):
            order = np.argsort(keys(segment[IDS]))
            segment = {field: values[order] for field, values in segment.items()}
            if (twice := segment[IDS][1:][np.diff(segment[IDS]) == 0]).size:
                raise ShoalError(f"The table {name} is given the id {twice[0]} twice. Keep one.")
        segment = {field: np.ascontiguousarray(values) for field, values in segment.items()}
        for values in segment.values():
            values.flags.writeable = False
        return Contents(int(given.get(SEED, self._contents.seed)), [segment] if len(ids) else [])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        self._check_here()
        empty: Segment = {
            IDS: np.empty(0, np.int64),
            WEIGHT: np.empty((0, self.embedding_dim), np.float32),
        }
        layers = self._layers()
        for name in (WEIGHT, IDS):
            chunks = empty[name], *layers.column(name)
            destination[prefix + name] = torch.from_numpy(np.concatenate(chunks))
        destination[prefix + SEED] = torch.tensor(self._contents.seed)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        given = {f: state_dict[prefix + f] for f in (WEIGHT, IDS, SEED) if prefix + f in state_dict}
        others = {k: v for k, v in state_dict.items() if k.removeprefix(prefix) not in (IDS, SEED)}
        if WEIGHT in given and given[WEIGHT].shape[1:] == self.weight.shape[1:]:
            self._check_outside_job()
            self._take(self._contents_of(given, repr(prefix + WEIGHT), copy=True))
            others[prefix + WEIGHT] = self.weight
        # torch reports what is missing or misshapen, and loads a subclass's own tensors.
        super()._load_from_state_dict(others, prefix, *rest)


def _in_order(ids: Ids) -> bool:
    chunks = (keys(ids[span.start : span.stop + 1]) for span in spans(0, len(ids), 0))
    return all((chunk[1:] > chunk[:-1]).all() for chunk in chunks)
