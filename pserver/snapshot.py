"""A shard's share of a checkpoint, from the barrier until it has been written."""

from collections.abc import Iterable

import numpy as np

from shoal.checkpoint.parts import Run, write_part
from shoal.files import Location
from shoal.proto.job_pb2 import TableSize
from shoal.proto.pserver_pb2 import WriteReply
from shoal.pserver.tables.chain import RowSnapshot
from shoal.pserver.tables.snapshot import Guard


class Snapshot:
    def __init__(
        self,
        folder: Location,
        slot: int,
        dense: Iterable[Run],
        rows: RowSnapshot,
        sizes: list[TableSize],
    ) -> None:
        self.folder, self._slot, self.rows, self._sizes = folder, slot, rows, sizes
        self._dense = [run._replace(values=np.array(run.values)) for run in dense]
        self.begun = False  # to be written

    def write(self, guard: Guard) -> WriteReply:
        rows = self.rows.write(self.folder, guard)
        part = write_part(self.folder, self._slot, self._dense)
        part.tables.extend(self._sizes)
        return WriteReply(part=part, rows=rows)
