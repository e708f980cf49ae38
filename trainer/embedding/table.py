"""What Embedding and EmbeddingBag share: a table's options, its rows, and its place in a job."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables.fields import IDS, SEED, fields_of
from shoal.errors import ShoalError, real_number, whole_number
from shoal.proto import job_pb2
from shoal.tensors.blocks import numpy_dtype
from shoal.tensors.rows import MOST_COUNT, MOST_MAX_ROWS, MOST_STEPS, Bounds, Rows
from shoal.trainer.arrays import from_array
from shoal.trainer.embedding.contents import Contents as Contents  # pickles look for it here
from shoal.trainer.embedding.contents import segment_of
from shoal.trainer.embedding.placeholder import Gradient, Placeholder

_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


class Link(NamedTuple):
    """A table in a job."""

    name: str
    number: int
    bounds: Bounds
    gradient: Gradient
    look_up: Callable[
        [Sequence[Rows]], bool
    ]  # fills in their values. False if the shards were lost


class Table(nn.Module):
    # A table that an earlier release has pickled has only these.
    min_count: int = 1
    steps_to_live: int | None = None
    max_rows: int | None = None
    _stored_dtype = "float32"

    def __init__(
        self,
        embedding_dim: int,
        *,
        init_std: float = 0.01,
        padding_idx: int | None = None,
        min_count: int = 1,
        steps_to_live: int | None = None,
        max_rows: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.embedding_dim = whole_number("embedding_dim", embedding_dim, 1, 1 << 20)
        self.init_std = real_number("init_std", init_std, 0)
        if padding_idx is not None:
            padding_idx = whole_number("padding_idx", padding_idx, -(2**63), 2**64 - 1)
            padding_idx = (padding_idx + 2**63) % 2**64 - 2**63
        self.padding_idx = padding_idx
        self.min_count, self.steps_to_live, self.max_rows = min_count, steps_to_live, max_rows
        self._bounds()
        self.weight = Placeholder(torch.empty(0, self.embedding_dim))
        self._contents = Contents(int(torch.randint(2**62, (), device="cpu")))
        self._link: Link | None = None
        self._behind = False  # a job has trained it, and was left before its end
        self.dtype = dtype

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, *, ids: Any = None, **options: Any
    ) -> Self:
        """A table that starts with these rows, under `ids` or else under 0, 1, 2 and so on."""
        weight = torch.as_tensor(embeddings)
        if weight.dim() != 2:
            raise ShoalError(f"embeddings must be a matrix of rows, not {list(weight.shape)}.")
        table = cls(weight.shape[1], **options)
        given = {WEIGHT: weight} | ({} if ids is None else {IDS: ids})
        table._take(table._contents_of(given, "from_pretrained", copy=True))
        table.weight.requires_grad_(not freeze)
        return table

    @property
    def dtype(self) -> torch.dtype:
        """Of the stored weights. Setting it converts them."""
        found: torch.dtype = getattr(torch, self._stored_dtype)
        return found

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        if not isinstance(dtype, torch.dtype) or dtype not in _DTYPES:
            raise ShoalError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}.")
        self._check_outside_job()
        self._contents = self._contents.in_dtype(_DTYPES[dtype], type(self).__name__)
        self._stored_dtype = _DTYPES[dtype]

    def extra_repr(self) -> str:
        usual = {"padding_idx": None, "min_count": 1, "steps_to_live": None, "max_rows": None}
        given = [n for n, v in (usual | {"dtype": torch.float32}).items() if getattr(self, n) != v]
        return ", ".join([str(self.embedding_dim), *(f"{n}={getattr(self, n)}" for n in given)])

    def __getstate__(self) -> Any:
        self._check_here()
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight.__class__ = Placeholder  # pickle has made it a plain Parameter

    def _bounds(self, of: str = "") -> Bounds:
        """As they are now: a script may set them between two fits."""
        count = whole_number("min_count" + of, self.min_count, 1, MOST_COUNT)
        steps, rows = self.steps_to_live, self.max_rows
        return Bounds(
            count if count > 1 else 0,
            0 if steps is None else whole_number("steps_to_live" + of, steps, 1, MOST_STEPS),
            0 if rows is None else whole_number("max_rows" + of, rows, 1, MOST_MAX_ROWS),
        )

    def _check_placeholder(self) -> None:
        if self.weight.numel():
            raise ShoalError(
                "A table's weight is only a placeholder, so rows that are put there would be "
                "ignored. Build the table with from_pretrained."
            )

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
        """From a state dict's weight, and perhaps its ids and seed."""
        seed = int(given.get(SEED, self._contents.seed))
        contents = self._contents.with_rows(segment_of(given, name, copy=copy), seed)
        return contents.in_dtype(self._stored_dtype, name)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        self._check_here()
        fields = fields_of(job_pb2.Table(dim=self.embedding_dim, dtype=self._stored_dtype))
        layers = self._contents.layers(fields)
        for name in (WEIGHT, IDS):
            dtype, shape, _ = fields[name]
            chunks = np.empty((0, *shape), numpy_dtype(dtype)), *layers.column(name)
            destination[prefix + name] = from_array(np.concatenate(chunks), dtype)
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
