"""A shard's tables, and the limit on its memory."""

from collections.abc import Iterator

from shoal.checkpoint.parts import Parts, Run
from shoal.checkpoint.tables import StoredTable
from shoal.errors import ShoalError
from shoal.process import memory
from shoal.proto import job_pb2
from shoal.pserver.tables.index import MOST_ROWS
from shoal.pserver.tables.table import ShardTable
from shoal.tensors.rows import Rows, buckets_of
from shoal.update_rules.rule import Options

# Room for the batches that are still in flight, and for writing a checkpoint.
_SPARE_BYTES, _SPARE_BYTES_A_ROW, _SPARE_ROWS = 32 << 20, 4, 1 << 28


class Tables:
    def __init__(self, spec: job_pb2.Spec, slot: int, slots: int, max_memory: int) -> None:
        self.all = [ShardTable(spec, table, buckets_of(slot, slots)) for table in spec.tables]
        self._name, self._max_memory = f"Shard {slot + 1} of {slots}", max_memory
        self.full = ""  # why the job must not go on

    def load(self, parts: Parts) -> None:
        def check() -> None:
            self._check_room()
            if self.full:
                raise ShoalError(self.full.rstrip("."))

        for table in self.all:
            table.load(StoredTable(parts, table.described), check)

    def fits(self, rows: Rows) -> bool:
        return rows.number < len(self.all) and self.all[rows.number].fits(rows)

    def update(self, gradients: list[Rows], divisor: float, options: Options) -> None:
        grew = False
        for gradient in gradients:
            table = self.all[gradient.number]
            before = table.rows
            table.update(gradient, divisor, options)
            grew |= table.rows > before
        if grew:
            self._check_room()

    def sizes(self) -> list[job_pb2.TableSize]:
        return [table.size() for table in self.all]

    def runs(self) -> Iterator[Run]:
        for table in self.all:
            yield from table.runs()

    def _check_room(self) -> None:
        rows = [table.rows for table in self.all]
        spare = _SPARE_BYTES + _SPARE_BYTES_A_ROW * sum(rows)
        if self._max_memory and memory.resident() + spare > self._max_memory:
            limit, remedy = f"its --max-memory of {self._max_memory:,} bytes", "a higher limit or "
        elif max(rows) + _SPARE_ROWS > MOST_ROWS:
            limit, remedy = "4 billion rows of one table", ""
        else:
            return
        largest = max(self.sizes(), key=lambda size: size.bytes)
        self.full = (
            f"{self._name} would pass {limit}: it has {largest.rows:,} rows of the table "
            f"{largest.name!r}, in {largest.bytes:,} bytes. Run the job again with {remedy}more "
            "--pservers on more memory, and it goes on from its last checkpoint."
        )
