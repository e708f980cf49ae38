"""The "parquet" format. A row group cannot be entered in the middle, so its rows are copied."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.data import storage
from shoal.data.formats.columns import ColumnFormat, layout_text, spans_of
from shoal.data.formats.scan import (
    MOST_RECORD_BYTES,
    READ_BYTES,
    Scan,
    Span,
    byte_limit,
    is_the_storages,
)

_MOST_BATCH_ROWS = 8192


class Parquet(ColumnFormat):
    scan_bytes = 512 << 20  # Arrow buffers each column by itself, and there may be hundreds

    def __init__(
        self,
        *,
        columns: Sequence[str] | None = None,
        column_types: Mapping[str, str] | None = None,
        max_record_bytes: int = MOST_RECORD_BYTES,
    ) -> None:
        super().__init__(columns, column_types)
        self._longest = byte_limit("max_record_bytes", max_record_bytes)

    def scan(self, file: Scan) -> Iterator[Span]:
        file.notes.copied = True
        if file.compression:
            raise file.refusal(f"is {file.compression}", "Unpack it: Parquet compresses itself.")
        if not file.head:
            return
        where = "its footer"
        with storage.open_file(file.path) as raw:
            try:
                source = pq.ParquetFile(
                    raw, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True
                )
                fields, done = source.schema_arrow, 0
                if len(set(fields.names)) < len(fields) or not len(fields):
                    raise file.refusal(f"has the columns {fields.names}", "Give each its own name.")
                chosen = [fields[at] for at in self.chosen(fields.names)]
                schema = pa.schema((field.name, _plain(field.type)) for field in chosen)
                for number in range(source.num_row_groups):
                    where = f"row group {number + 1}, after row {done}"
                    for batch in self._batches(file, source, number, schema):
                        yield from spans_of(batch)
                        done += len(batch)
                if done != source.metadata.num_rows:
                    raise ValueError(f"it claims {source.metadata.num_rows} rows, and has {done}")
            except (pa.ArrowException, OSError, ValueError) as error:
                if is_the_storages(error):
                    raise
                raise file.refusal(
                    f"is cut, corrupt or no Parquet file, in {where}: {error}",
                    "Check format, or copy it again.",
                ) from None
        file.notes.layout = layout_text(schema)

    def _batches(
        self, file: Scan, source: pq.ParquetFile, number: int, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        group = source.metadata.row_group(number)
        row_bytes = max(1, group.total_byte_size // max(1, group.num_rows))
        if row_bytes > self._longest:
            what = f"in row group {number + 1} rows"
            raise file.too_large(what, "max_record_bytes", self._longest)
        rows = min(_MOST_BATCH_ROWS, max(1, 4 * READ_BYTES // row_bytes))
        for batch in source.iter_batches(rows, [number], schema.names, use_threads=False):
            batch = batch.select(schema.names)
            batch.validate(full=True)
            columns = zip(batch.columns, schema.types, strict=True)
            yield pa.RecordBatch.from_arrays([c.cast(kind) for c, kind in columns], schema=schema)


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
