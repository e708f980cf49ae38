"""The tensors and rows that follow a header, and their compression."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from shoal.lane.headers import RowsHeader
from shoal.tensors.blocks import Layout, Piece, aligned, raw
from shoal.tensors.rows import Rows, Values

COMPRESSIONS = ("bf16", "fp16")
MOST_ROW_BYTES = 1 << 33
_STRIDE = 1 << 19  # elements at a time, so that the first travel while the next are converted

Fill = Callable[[Sequence[memoryview]], None]
# Flat gradients, by tensor, that a push sends from where they lie, to save a copy.
Lent = Mapping[int, NDArray[np.float32]]


class Codec:
    """Carries float32 memory as it is, or in 16 bits."""

    def __init__(self, compression: str = "") -> None:
        self.compresses = bool(compression)
        if compression:
            from shoal.tensors.floats16 import KERNELS  # here, since numba is slow to import

            self._narrow, self._widen = KERNELS[compression]

    def pack(self, views: Sequence[memoryview]) -> Iterable[memoryview]:
        return self._packed(views) if self.compresses else views

    def unpack(self, fill: Fill, views: Sequence[memoryview]) -> None:
        if not self.compresses:
            fill(views)
            return
        for words in _strides(views):
            halves = np.empty(words.size, np.uint16)
            fill([raw(halves)])
            self._widen(halves, words)

    def _packed(self, views: Sequence[memoryview]) -> Iterator[memoryview]:
        for words in _strides(views):
            self._narrow(words, halves := np.empty(words.size, np.uint16))
            yield raw(halves)


EXACT = Codec()


class Spans:
    """One shard's share of a lane's weights, or of its gradients. Only trained tensors are packed."""

    def __init__(self, memory: memoryview, layout: Layout, pieces: Sequence[Piece]) -> None:
        pieces, end = sorted(pieces, key=lambda piece: piece.offset), layout.trained_size
        self._select_trained = partial(_select, memory, [p for p in pieces if p.offset < end])
        select_others = partial(_select, memory, [p for p in pieces if p.offset >= end])
        self._trained = lru_cache(maxsize=16)(self._select_trained)
        self._others = lru_cache(maxsize=16)(select_others)

    def pack(self, mask: bytes, codec: Codec, lent: Lent | None = None) -> Iterator[memoryview]:
        trained = self._select_trained(mask, lent) if lent else self._trained(mask)
        return chain(codec.pack(trained), self._others(mask))

    def unpack(self, mask: bytes, codec: Codec, fill: Fill) -> None:
        codec.unpack(fill, self._trained(mask))
        fill(self._others(mask))


def row_headers(rows: Iterable[Rows]) -> tuple[RowsHeader, ...]:
    return tuple(
        RowsHeader(r.table, r.number, len(r.ids), r.values.shape[1], r.bounds) for r in rows
    )


def pack_rows(rows: Sequence[Rows], codec: Codec) -> Iterator[memoryview]:
    """All ids and sightings come first, and then all values."""
    return chain(_exact_views(rows), codec.pack(value_views(each.values for each in rows)))


def unpack_rows(described: Sequence[RowsHeader], fill: Fill, codec: Codec) -> list[Rows]:
    if sum(header.count * (12 + 4 * header.width) for header in described) > MOST_ROW_BYTES:
        raise EOFError(f"a header claims over {MOST_ROW_BYTES >> 30} GiB of rows")
    rows = []
    for header in described:
        count, bounds = header.count, header.bounds
        ids, values = np.empty(count, np.int64), np.empty((count, header.width), np.float32)
        sightings = np.empty(count, np.uint32) if bounds.min_count else None
        rows.append(Rows(header.table, header.number, ids, values, bounds, sightings))
    fill(_exact_views(rows))
    codec.unpack(fill, value_views(each.values for each in rows))
    return rows


def value_views(values: Iterable[Values]) -> list[memoryview]:
    return [raw(each) for each in values if each.size]


def _exact_views(rows: Sequence[Rows]) -> list[memoryview]:
    return [raw(r.ids) for r in rows] + [raw(r.sightings) for r in rows if r.sightings is not None]


def _select(
    memory: memoryview, pieces: Sequence[Piece], mask: bytes, lent: Lent | None = None
) -> list[memoryview]:
    """The bytes of the masked tensors' pieces. Neighbours travel with the padding between them."""
    views, start, stop = [], 0, 0
    for piece in pieces if mask else ():
        if not mask[piece.tensor]:
            continue
        if aligned(stop) != piece.offset:
            views.append(memory[start:stop])
            start = piece.offset
        stop = piece.offset + piece.size
        if lent and piece.tensor in lent:
            own = lent[piece.tensor][piece.start : piece.stop]
            views += memory[start : piece.offset], raw(own)
            start = stop
    return [view for view in (*views, memory[start:stop]) if view]


def _strides(views: Sequence[memoryview]) -> Iterator[NDArray[np.uint32]]:
    for view in views:
        words = np.frombuffer(view, np.uint32)
        for start in range(0, words.size, _STRIDE):
            yield words[start : start + _STRIDE]
