"""The "parquet" format. A small local dataset is copied, and any other is read by row group."""

import io
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.data import storage
from shoal.data.formats.columns import Column, ColumnFormat, finder, layout_text, spans_of
from shoal.data.formats.partitions import column_of, partitions_of
from shoal.data.formats.scan import (
    MOST_RECORD_BYTES,
    READ_BYTES,
    Notes,
    Scan,
    Span,
    byte_limit,
    is_the_storages,
    switch,
)
from shoal.errors import ShoalError

_MOST_BATCH_ROWS = 8192
_MAGIC, _TAIL_BYTES = b"PAR1", 8
_SAMPLED_BYTES = 16 << 10


class Parquet(ColumnFormat):
    scan_bytes = 512 << 20  # Arrow buffers each column by itself, and there may be hundreds

    def __init__(
        self,
        *,
        columns: Sequence[str] | None = None,
        column_types: Mapping[str, str] | None = None,
        partitioning: str | None = None,
        in_place: bool | None = None,
        max_record_bytes: int = MOST_RECORD_BYTES,
    ) -> None:
        super().__init__(columns, column_types)
        if partitioning not in (None, "hive"):
            raise ShoalError(f"partitioning must be 'hive' or None, not {partitioning!r}.")
        self._hive = bool(partitioning)
        self.in_place = None if in_place is None else switch("in_place", in_place)
        self._longest = byte_limit("max_record_bytes", max_record_bytes)

    def scan(self, file: Scan) -> Iterator[Span]:
        file.notes.copied = True
        if file.compression:
            raise file.refusal(f"is {file.compression}", "Unpack it: Parquet compresses itself.")
        if not file.head:
            return
        with storage.open_file(file.path) as raw:
            with _decoding(file.path, "its footer"):
                source = pq.ParquetFile(
                    raw, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True
                )
                chosen, done = self._chosen(file.path, source.schema_arrow), 0
            for number in range(source.num_row_groups):
                with _decoding(file.path, f"row group {number + 1}, after row {done}"):
                    for batch in self._batches(file.path, source, number, chosen):
                        yield from spans_of(batch)
                        done += len(batch)
            with _decoding(file.path, "its footer"):
                _check_rows(source.metadata.num_rows, done)
        file.notes.layout = chosen.layout

    def survey(self, path: str, size: int) -> tuple[Notes, int]:
        """What the footer says, and a checksum that stands for the file."""
        if not size:
            return Notes(), 0
        with _decoding(path, "its footer"):
            metadata, crc = _footer(path, size), self._fingerprint(path, size)
            chosen = self._chosen(path, metadata.schema.to_arrow_schema())
            notes = Notes(layout=chosen.layout)
            for number in range(metadata.num_row_groups):
                self._row_bytes(path, metadata, number)
                notes.groups.append(metadata.row_group(number).num_rows)
                for chunk in chosen.chunks(metadata.row_group(number)):
                    # A value that is encoded in a few bits takes a word in memory.
                    notes.group_bytes += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
            _check_rows(metadata.num_rows, sum(notes.groups))
        return notes, crc

    def read_group(self, path: str, number: int, then: storage.Version, crc: int) -> pa.Table:
        """The last two are from when the file was surveyed."""
        changed = ShoalError(f"{path!r} changed during the job. Restore it and run the job again.")
        with _decoding(path, f"row group {number + 1}"):
            now = storage.version(path)
            if now != then and (now.size != then.size or self._fingerprint(path, now.size) != crc):
                raise changed
            metadata = _footer(path, now.size)
            chosen = self._chosen(path, metadata.schema.to_arrow_schema())
            ranges = list(map(_range_of, chosen.chunks(metadata.row_group(number))))
            with storage.open_ranges(path, now.size, ranges) as raw:
                if storage.version(path) != now:
                    raise changed
                source = pq.ParquetFile(
                    raw, metadata=metadata, pre_buffer=False, page_checksum_verification=True
                )
                table = source.read_row_group(number, chosen.names, use_threads=False)
            _check_rows(metadata.row_group(number).num_rows, len(table))
            return pa.Table.from_arrays(chosen.arrays(table), schema=chosen.stored)

    def _batches(
        self, path: str, source: pq.ParquetFile, number: int, chosen: "_Chosen"
    ) -> Iterator[pa.RecordBatch]:
        fitting = 4 * READ_BYTES // self._row_bytes(path, source.metadata, number)
        rows = min(_MOST_BATCH_ROWS, max(1, fitting))
        for batch in source.iter_batches(rows, [number], chosen.names, use_threads=False):
            yield pa.RecordBatch.from_arrays(chosen.arrays(batch), schema=chosen.stored)

    def _fingerprint(self, path: str, size: int) -> int:
        """Footers alone can be equal where the values are only in another order."""
        start = _footer_start(path, size)
        ranges = (0, min(start, _SAMPLED_BYTES)), (max(0, start - _SAMPLED_BYTES), size)
        added = repr(self._partitions(path)).encode()
        return zlib.crc32(b"".join([*storage.read_ranges(path, ranges), added]))

    def _partitions(self, path: str) -> dict[str, str | None]:
        wanted = finder(self.wanted or ())
        return {
            name: value
            for name, value in partitions_of(path).items()
            if (wanted(name) is not None if self.wanted else self._hive)
        }

    def _chosen(self, path: str, fields: pa.Schema) -> "_Chosen":
        if len(set(fields.names)) < len(fields) or not len(fields):
            raise ShoalError(f"{path!r} has the columns {fields.names}. Give each its own name.")
        in_file = finder(fields.names)
        partitions = {n: value for n, value in self._partitions(path).items() if in_file(n) is None}
        return _Chosen([fields[at] for at in self.chosen(fields.names)], partitions)

    def _row_bytes(self, path: str, metadata: pq.FileMetaData, number: int) -> int:
        group = metadata.row_group(number)
        if (size := max(1, group.total_byte_size // max(1, group.num_rows))) > self._longest:
            raise ShoalError(
                f"{path!r} has in row group {number + 1} rows of over {self._longest} bytes. If that "
                "is right, raise format_options['max_record_bytes']."
            )
        return int(size)


class _Chosen:
    """The columns that a dataset takes from one file, and from the names of its folders."""

    def __init__(self, fields: Sequence[pa.Field], partitions: Mapping[str, str | None]) -> None:
        self._own = [Column(field.name, _plain(field.type)) for field in fields]
        self.names, self._partitions = [field.name for field in fields], partitions
        own = [(column.name, column.type) for column in self._own]
        self.stored = pa.schema(own + [(name, pa.string()) for name in partitions])

    @property
    def layout(self) -> str:
        added = [column_of(*each) for each in self._partitions.items()]
        return layout_text(self.stored, self._own + added)

    def arrays(self, read: pa.RecordBatch | pa.Table) -> list[Any]:
        read.validate(full=True)
        arrays = [read[column.name].cast(column.type) for column in self._own]
        added = (pa.scalar(value, pa.string()) for value in self._partitions.values())
        return arrays + [pa.repeat(value, len(read)) for value in added]

    def chunks(self, group: pq.RowGroupMetaData) -> Iterator[pq.ColumnChunkMetaData]:
        nested = tuple(f"{name}." for name in self.names)
        for chunk in map(group.column, range(group.num_columns)):
            if f"{chunk.path_in_schema}.".startswith(nested):
                yield chunk


@contextmanager
def _decoding(path: str, where: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        if is_the_storages(error):
            raise
        raise ShoalError(
            f"{path!r} is cut, corrupt or no Parquet file, in {where}: {str(error).rstrip('.')}. "
            "Check format, or copy it again."
        ) from None


def _footer(path: str, size: int) -> pq.FileMetaData:
    (footer,) = storage.read_ranges(path, [(_footer_start(path, size), size)])
    return pq.read_metadata(io.BytesIO(_MAGIC + footer))


def _footer_start(path: str, size: int) -> int:
    (tail,) = storage.read_ranges(path, [(max(0, size - _TAIL_BYTES), size)])
    start = size - _TAIL_BYTES - int.from_bytes(tail[:4], "little")
    if tail[4:] != _MAGIC or start < len(_MAGIC):
        raise ValueError("it does not end as one does")
    return start


def _range_of(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _check_rows(claimed: int, found: int) -> None:
    if claimed != found:
        raise ValueError(f"it claims {claimed} rows, and has {found}")


def _plain(kind: pa.DataType) -> pa.DataType:
    """Without dictionaries, which differ from file to file, or views, which cannot be shuffled."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        make = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return make(_plain(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct((field.name, _plain(field.type)) for field in kind)
    return {"string_view": pa.string(), "binary_view": pa.binary()}.get(str(kind), kind)
