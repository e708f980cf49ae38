"""Compiles kernels by running each once. `python -m shoal.pserver.precompile` fills numba's cache."""

from itertools import cycle

import numpy as np

from shoal.checkpoint.tables.metadata import Metadata
from shoal.lane.payload import COMPRESSIONS, Codec
from shoal.proto.job_pb2 import Group, Spec, Table, Tensor
from shoal.pserver.dense import kernels
from shoal.pserver.dense.blocks import Blocks
from shoal.pserver.optim.options import PackedOptions
from shoal.pserver.tables.counts import Counts
from shoal.pserver.tables.table import ShardTable
from shoal.tensors import row_kernels
from shoal.tensors.blocks import lazy_memory
from shoal.tensors.floats16 import LARGEST
from shoal.tensors.rows import BUCKETS, Bounds, Rows
from shoal.update_rules.registry import RULES

_GROUPS = [Group(optimizer=name, options={"eps": 1}) for name in RULES]
_OPTIONS = PackedOptions(_GROUPS).of(b"").kernels


def compile_dense() -> None:
    """A shard does this at its start, before a lease depends on its being prompt."""
    tensors = [Tensor(shape=[1], dtype="float32", group=group) for group in range(len(_GROUPS))]
    blocks = Blocks(Spec(tensors=tensors, groups=_GROUPS), 0, 1)
    buffer = blocks.new_buffer(lazy_memory(blocks.layout.size))
    nothing = blocks.mask(bytes(len(tensors)))
    blocks.update(nothing, buffer.weights, 1.0, _OPTIONS, buffer)
    blocks.accumulate(nothing, buffer.weights, 1.0, nothing, buffer.weights)
    blocks.refresh(buffer)
    kernels.squares(buffer.weights, 1)
    kernels.add_to(np.empty(0), buffer.weights[:0])
    kernels.move_toward(buffer.weights, buffer.weights, 1.0)


def compile_all() -> None:
    compile_dense()
    ids, values = np.zeros(1, np.int64), np.zeros((1, 1), np.float32)
    for compression in COMPRESSIONS:
        codec, views = Codec(compression), [memoryview(bytearray(4))]
        codec.unpack(lambda _: None, views)
        list(codec.pack(views))
    rows = Rows(True, 0, ids, values, Bounds(2, 1, 1), np.full(1, 2, np.uint32))
    for (group, rule), dtype in zip(enumerate(RULES.values()), cycle(LARGEST)):
        if rule.update_row:
            described = Table(dim=1, group=group, dtype=dtype)
            table = ShardTable(Spec(groups=_GROUPS), described, range(BUCKETS), Metadata())
            table.fits(rows)
            table.update(rows, 1.0, _OPTIONS)
            table.marks.settle(committed=False, base=False)
    Counts([np.ones(1, np.uint64)] * BUCKETS, range(1)).turn(-1)
    row_kernels.summed([rows], [1.0])
    row_kernels.cuts(ids, ids)
    row_kernels.copy_rows(values[0], ids, values, True)
    # A trainer reads a finished table from memory that cannot be written to.
    row_kernels.search(np.frombuffer(bytes(8), np.int64), ids, np.zeros(1, np.bool_))


if __name__ == "__main__":
    compile_all()
