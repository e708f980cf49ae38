"""Compiles kernels by running each once. `python -m shoal.pserver.precompile` fills numba's cache."""

import numpy as np

from shoal.lane.payload import COMPRESSIONS, Codec
from shoal.proto.job_pb2 import Group, Spec, Table, Tensor
from shoal.pserver.dense import kernels
from shoal.pserver.dense.blocks import Blocks
from shoal.pserver.optim.options import PackedOptions
from shoal.pserver.tables.table import ShardTable
from shoal.tensors import row_kernels
from shoal.tensors.blocks import lazy_memory
from shoal.tensors.rows import BUCKETS, Rows
from shoal.update_rules.registry import RULES

_GROUPS = [Group(optimizer=name) for name in RULES]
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
    for group, rule in enumerate(RULES.values()):
        if rule.update_row:
            table = ShardTable(Spec(groups=_GROUPS), Table(dim=1, group=group), range(BUCKETS))
            table.fits(rows := Rows(True, 0, ids, values))
            table.update(rows, 1.0, _OPTIONS)
            table.look_up(ids)
            table.marks.settle(committed=False, base=False)
    row_kernels.summed([(ids, values, 1.0)])
    row_kernels.copy_rows(values[0], ids, values, True)
    # A trainer reads a finished table from memory that cannot be written to.
    stored = np.frombuffer(bytes(8), np.int64), np.frombuffer(bytes(4), np.float32).reshape(1, 1)
    row_kernels.search(*stored, ids, values, found := np.zeros(1, np.bool_))
    row_kernels.fill_unseen(ids, found, 0, 0.0, values)


if __name__ == "__main__":
    compile_all()
