"""A shard's tables, and the limit on its memory."""

from collections.abc import Iterator

from shoal.checkpoint.parts import Parts, Run
from shoal.checkpoint.tables.files import open_each, row_files, within
from shoal.checkpoint.tables.metadata import Metadata
from shoal.errors import ShoalError
from shoal.process import memory
from shoal.proto import job_pb2
from shoal.pserver.tables.chain import Chain
from shoal.pserver.tables.store import MOST_ROWS
from shoal.pserver.tables.table import ShardTable
from shoal.tensors.rows import Rows, buckets_of
from shoal.update_rules.rule import Options

# Room for the batches that are still in flight, and for writing a checkpoint.
_SPARE_BYTES, _SPARE_BYTES_A_ROW, _SPARE_SHARE, _SPARE_ROWS = 32 << 20, 4, 1 / 12, 1 << 28
# For rows that change before a checkpoint has written them.
LEAST_COPIED_BYTES, _COPIED_SHARE = 16 << 20, 0.2


class Tables:
    def __init__(self, spec: job_pb2.Spec, slot: int, slots: int, max_memory: int) -> None:
        self._spec, self._buckets = spec, buckets_of(slot, slots)
        self.all: list[ShardTable] = []
        self._name, self.max_memory = f"Shard {slot + 1} of {slots}", max_memory
        self.full = ""  # why the job must not go on
        self.saving = False  # so the spare memory is in use
        self._resident = 0  # apart from the tables, when no checkpoint was being written

    def load(self, parts: Parts, manifest: job_pb2.Manifest) -> None:
        def check() -> None:
            self._check_room()
            if self.full:
                raise ShoalError(self.full.rstrip("."))

        self.all = [
            ShardTable(self._spec, table, self._buckets, Metadata.read(parts, table.name))
            for table in self._spec.tables
        ]
        files, base_bytes = within(row_files(manifest), self._buckets), 0
        for file, layers in zip(files, open_each(parts.locator, files), strict=True):
            for table in self.all:
                if layer := layers.get(table.name):
                    table.load(layer, delta=file.delta, on_growth=check)
                    rows = 0 if file.delta else layer.span().stop - layer.span().start
                    base_bytes += 4 * table.store.stride * rows
        chained = within(manifest.rows, self._buckets)
        self.chain = Chain(self.all, self._buckets, chained, base_bytes)

    def fits(self, rows: Rows) -> bool:
        return rows.number < len(self.all) and self.all[rows.number].fits(rows)

    def update(self, gradients: list[Rows], divisor: float, options: Options) -> None:
        grew = False
        for gradient in gradients:
            table = self.all[gradient.number]
            before = table.nbytes
            table.update(gradient, divisor, options)
            grew |= table.nbytes > before
        if grew:
            self._check_room()

    def sizes(self) -> list[job_pb2.TableSize]:
        return [table.size() for table in self.all]

    def runs(self) -> Iterator[Run]:
        for table in self.all if self._buckets else ():
            yield from table.runs()

    def room_for_copies(self) -> int:
        """In bytes. Ask just after a snapshot has been taken."""
        room = _COPIED_SHARE * sum(table.nbytes for table in self.all)
        if self.max_memory:
            room = min(room, self.max_memory - memory.resident() - self._spare())
        return int(max(LEAST_COPIED_BYTES, room))

    def _spare(self) -> float:
        return _SPARE_BYTES + sum(
            _SPARE_BYTES_A_ROW * t.store.end + _SPARE_SHARE * t.nbytes + 2 * t.counts.nbytes
            for t in self.all
        )

    def _check_room(self) -> None:
        rows, size = (
            [table.store.end for table in self.all],
            sum(table.nbytes for table in self.all),
        )
        if self.max_memory and not self.saving:
            self._resident = memory.resident() - size
        if self.max_memory and self._resident + size + self._spare() > self.max_memory:
            limit, remedy = f"its --max-memory of {self.max_memory:,} bytes", "a higher limit or "
        elif max(rows) + _SPARE_ROWS > MOST_ROWS:
            limit, remedy = "4 billion rows of one table", ""
        else:
            return
        largest = max(self.sizes(), key=lambda size: size.bytes)
        self.full = (
            f"{self._name} would pass {limit}: it has {largest.rows:,} rows of the table "
            f"{largest.name!r}, in {largest.bytes:,} bytes. Run the job again with {remedy}more "
            "--pservers on more memory, and it goes on from its last checkpoint. To keep a table "
            "from growing, give it max_rows."
        )
