"""The tensors that follow a header on a gRPC lane, and their compression."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.cluster.layout import Layout, Piece, selector

COMPRESSIONS = ("bf16", "fp16")
_STRIDE = 1 << 19  # elements at a time, so that the first travel while the next are converted

Fill = Callable[[Sequence[memoryview]], None]


class Codec:
    """Carries float32 memory as it is, or in 16 bits."""

    def __init__(self, compression: str = "") -> None:
        self.compresses = bool(compression)
        if compression:
            from shoal.cluster.halves import KERNELS  # here, since numba is slow to import

            self._narrow, self._widen = KERNELS[compression]

    def pack(self, views: Sequence[memoryview]) -> Iterable[memoryview]:
        return self._packed(views) if self.compresses else views

    def unpack(self, fill: Fill, views: Sequence[memoryview]) -> None:
        if not self.compresses:
            fill(views)
            return
        for words in _strides(views):
            halves = np.empty(words.size, np.uint16)
            fill([halves.view(np.uint8).data])
            self._widen(halves, words)

    def _packed(self, views: Sequence[memoryview]) -> Iterator[memoryview]:
        for words in _strides(views):
            self._narrow(words, halves := np.empty(words.size, np.uint16))
            yield halves.view(np.uint8).data


EXACT = Codec()


class Spans:
    """One shard's share of a lane's weights, or of its gradients. Only trained tensors are packed."""

    def __init__(self, memory: memoryview, layout: Layout, pieces: Sequence[Piece]) -> None:
        self._trained = selector(memory, [p for p in pieces if p.offset < layout.trained_size])
        self._others = selector(memory, [p for p in pieces if p.offset >= layout.trained_size])

    def pack(self, mask: bytes, codec: Codec) -> Iterator[memoryview]:
        yield from codec.pack(self._trained(mask))
        yield from self._others(mask)

    def unpack(self, mask: bytes, codec: Codec, fill: Fill) -> None:
        codec.unpack(fill, self._trained(mask))
        fill(self._others(mask))


def _strides(views: Sequence[memoryview]) -> Iterator[NDArray[np.uint32]]:
    for view in views:
        words = np.frombuffer(view, np.uint32)
        for start in range(0, words.size, _STRIDE):
            yield words[start : start + _STRIDE]
