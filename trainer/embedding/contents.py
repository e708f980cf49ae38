"""A table's rows in a trainer, outside a job."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables.fields import IDS, STAMP, Field, Segment, keys
from shoal.checkpoint.tables.layers import Layer, Layers, spans
from shoal.checkpoint.tables.metadata import Metadata
from shoal.errors import ShoalError
from shoal.tensors import floats16, row_kernels
from shoal.tensors.blocks import numpy_dtype
from shoal.tensors.rows import Ids, Values
from shoal.trainer.arrays import as_array, dtype_of

INTEGERS = {
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
}


def as_ids(tensor: torch.Tensor) -> Ids:
    """Flat. A uint64 keeps its bits."""
    return tensor.numpy(force=True).astype(np.int64, copy=False).ravel()


@dataclass(frozen=True)
class Contents:
    """They are never written to."""

    seed: int
    # None is empty, and the first with an id counts.
    segments: list[Segment] = field(default_factory=list)
    owner: Callable[[], Optimizer | None] | None = None  # of the segments' optimizer state
    metadata: Metadata = field(default_factory=Metadata)

    @classmethod
    def mapped(cls, stored: Layers, owner: Optimizer | None) -> "Contents":
        segments = [segment for layer in stored.all if len((segment := layer.mapped())[IDS])]
        return cls(
            stored.metadata.seed, segments, weakref.ref(owner) if owner else None, stored.metadata
        )

    def __deepcopy__(self, memo: object) -> "Contents":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the ids and weights of the rows that have not been evicted."""
        segments = []
        for segment in self.segments:
            if (alive := self.metadata.are_alive(segment[IDS], segment.get(STAMP, 0))).any():
                kept = slice(None) if alive.all() else alive
                segments.append({name: segment[name][kept] for name in (IDS, WEIGHT)})
        return Contents, (self.seed, segments)

    def layers(self, fields: Mapping[str, Field]) -> Layers:
        return Layers(list(map(Layer, self.segments)), fields, self.metadata)

    def read(self, ids: Ids, std: float, out: Values) -> None:
        known = np.zeros(len(ids), np.bool_)
        for segment, wanted, places in self._find(ids):
            out[wanted], known[wanted] = floats16.widened(segment[WEIGHT].take(places, 0)), True
        row_kernels.fill_unseen(ids, known, self.seed, std, out)

    def with_rows(self, rows: Segment, seed: int) -> "Contents":
        """These in place of all. An id that has a row keeps its optimizer state and its age."""
        segments, new = [], np.ones(len(rows[IDS]), np.bool_)
        if (clock := self.metadata.clock) or self.owner:
            for segment, wanted, places in self._find(rows[IDS]):
                kept = {name: values[places] for name, values in segment.items()}
                segments.append(kept | {WEIGHT: rows[WEIGHT][wanted]})
                new[wanted] = False
        if segments:
            rows = {name: values[new] for name, values in rows.items()}
        if count := len(rows[IDS]):
            segments.append(rows | {STAMP: np.broadcast_to(np.int64(clock).astype("u4"), count)})
        return Contents(seed, segments, self.owner, self.metadata.for_new_base())

    def in_dtype(self, dtype: str, table: str) -> "Contents":
        segments = [s | {WEIGHT: _converted(s[WEIGHT], dtype, table)} for s in self.segments]
        return replace(self, segments=segments)

    def _find(self, ids: Ids) -> Iterator[tuple[Segment, Ids, Ids]]:
        """Each segment that has some of these ids' rows, with their places in `ids` and in it."""
        found, metadata = np.zeros(len(ids), np.bool_), self.metadata
        for segment in self.segments:
            wanted, places = row_kernels.search(segment[IDS], ids, found)
            if wanted.size and metadata.evicted.any():
                stamps = segment[STAMP][places] if STAMP in segment else 0
                alive = metadata.are_alive(ids[wanted], stamps)
                wanted, places = wanted[alive], places[alive]
            if wanted.size:
                yield segment, wanted, places


def segment_of(given: Mapping[str, Any], table: str, *, copy: bool) -> Segment:
    """From a weight of the right width, and perhaps ids. Without ids, rows count from 0."""
    weight = given[WEIGHT].detach()
    ids = torch.as_tensor(given[IDS]) if IDS in given else torch.arange(len(weight))
    if ids.dtype not in INTEGERS or ids.shape != weight.shape[:1]:
        raise ShoalError(
            f"The table {table} needs an integer id for each of its {len(weight)} rows, not "
            f"{ids.dtype} of shape {list(ids.shape)}. For strings, use shoal.hash_ids."
        )
    stored = weight if dtype_of(weight) in floats16.LARGEST else weight.float()
    segment = {IDS: as_ids(ids), WEIGHT: as_array(stored)}
    if copy or not _in_order(segment[IDS]):
        order = np.argsort(keys(segment[IDS]))
        segment = {field: values[order] for field, values in segment.items()}
        if (twice := segment[IDS][1:][np.diff(segment[IDS]) == 0]).size:
            raise ShoalError(f"The table {table} is given the id {twice[0]} twice. Keep one.")
    for values in segment.values():
        values.flags.writeable = False
    return segment


def _in_order(ids: Ids) -> bool:
    chunks = (keys(ids[span.start : span.stop + 1]) for span in spans(0, len(ids), 0))
    return all((chunk[1:] > chunk[:-1]).all() for chunk in chunks)


def _converted(weights: NDArray[Any], dtype: str, table: str) -> NDArray[Any]:
    if weights.dtype == numpy_dtype(dtype):
        return weights
    if not floats16.fit_in(values := floats16.widened(weights), dtype):
        raise ShoalError(
            f"The table {table} is given a value beyond {dtype}, whose largest is "
            f"{floats16.LARGEST[dtype]:g}. Scale the rows down, or give the table a wider dtype."
        )
    return floats16.narrowed(values, dtype)
