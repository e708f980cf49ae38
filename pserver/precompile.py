"""`python -m shoal.pserver.precompile` fills numba's cache, as an image should have it."""

import numpy as np

from shoal.job.spec import OPTION_COLUMNS
from shoal.lane.payload import COMPRESSIONS, Codec
from shoal.proto import job_pb2
from shoal.pserver.dense import kernels
from shoal.pserver.tables.table import Table
from shoal.tensors import row_kernels
from shoal.tensors.rows import BUCKETS, Rows


def precompile() -> None:
    kernels.compile_all()
    ids, values = np.zeros(1, np.int64), np.zeros((1, 1), np.float32)
    for compression in COMPRESSIONS:
        codec, views = Codec(compression), [memoryview(bytearray(4))]
        codec.unpack(lambda _: None, views)
        list(codec.pack(views))
    table = Table(
        job_pb2.Spec(groups=[job_pb2.Group(optimizer="SparseAdam")]),
        job_pb2.Table(dim=1, group=0),
        range(BUCKETS),
    )
    table.fits(rows := Rows(True, 0, ids, values))
    table.update(rows, 1.0, np.zeros((1, OPTION_COLUMNS + 1)))
    table.look_up(ids)
    row_kernels.summed([(ids, values, 1.0)])
    row_kernels.copy_rows(values[0], ids, values, True)
    # A trainer reads a finished table from memory that cannot be written to.
    stored = np.frombuffer(bytes(8), np.int64), np.frombuffer(bytes(4), np.float32).reshape(1, 1)
    row_kernels.search(*stored, ids, values, found := np.zeros(1, np.bool_))
    row_kernels.fill_unseen(ids, found, 0, 0.0, values)


if __name__ == "__main__":
    precompile()
