"""A shard's terms of a gradient's squared norm: one for each block of a tensor or bucket of a table.

No term depends on which shard has it, and their sum is exact, so the norm is the same on any cluster.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.tables.fields import bucket_of
from shoal.pserver.dense import kernels
from shoal.pserver.dense.blocks import Blocks
from shoal.pserver.optim.kernels import Mask
from shoal.tensors.blocks import BLOCK
from shoal.tensors.rows import Rows
from shoal.update_rules.rule import Floats


def norm_terms(blocks: Blocks, present: Mask, gradients: Floats, rows: Sequence[Rows]) -> bytes:
    dense = [number for number in blocks.trained() if present[blocks.pieces[number].tensor]]
    terms = [kernels.squares(blocks.in_lane(number, gradients), BLOCK) for number in dense]
    terms += [_of_rows(blocks, gradient) for gradient in rows]
    return b"".join(each[each != 0].astype("<f8").tobytes() for each in terms)


def _of_rows(blocks: Blocks, gradient: Rows) -> NDArray[np.float64]:
    squares = np.square(gradient.values, dtype=np.float64)
    if gradient.table:
        return np.bincount(bucket_of(gradient.ids), squares.sum(1)).astype(np.float64)
    # Two shards may each hold a part of one row.
    (piece,) = (piece for piece in blocks.pieces if piece.tensor == gradient.number)
    places = gradient.ids[:, None] * squares.shape[1] + np.arange(squares.shape[1])
    own = (piece.start <= places) & (places < piece.stop)
    return np.bincount(places[own] // BLOCK, squares[own]).astype(np.float64)
