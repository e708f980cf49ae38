"""Which of a batch's rows go to which shard, and where the rows that come back belong.

numba is imported only when it is needed, since most models have no rows.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from shoal.tensors.blocks import Piece
from shoal.tensors.rows import Rows, buckets_of


class Routing:
    def __init__(self, pieces: Sequence[Sequence[Piece]]) -> None:
        self._pieces = [{piece.tensor: piece for piece in held} for held in pieces]
        self._buckets = np.array([buckets_of(n, len(pieces)).start for n in range(len(pieces) + 1)])

    def split(self, rows: Rows) -> dict[int, Rows]:
        """By slot. A table's ids must be in order of bucket, and a tensor's in their own."""
        if not rows.table:
            width, held = rows.values.shape[1], enumerate(self._pieces)
            return {
                slot: rows.cut(*rows.ids.searchsorted([p.start // width, -(-p.stop // width)]))
                for slot, pieces in held
                if (p := pieces.get(rows.number))
            }
        if len(self._pieces) == 1:
            return {0: rows}
        from shoal.tensors.row_kernels import cuts

        ends = pairwise(cuts(rows.ids, self._buckets).tolist())
        return {slot: rows.cut(start, stop) for slot, (start, stop) in enumerate(ends)}

    def write(self, slot: int, rows: Rows, memory: memoryview) -> None:
        """Put a shard's changed rows of a dense tensor among the lanes' weights."""
        from shoal.tensors.row_kernels import copy_rows

        piece = self._pieces[slot][rows.number]
        flat = np.frombuffer(memory, np.float32, piece.stop - piece.start, piece.offset)
        copy_rows(flat, rows.ids * rows.values.shape[1] - piece.start, rows.values, False)
