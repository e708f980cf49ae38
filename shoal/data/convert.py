"""Writes a dataset as parts of another format. The folder appears whole or not at all."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from shoal.data.formats.example import encode_example
from shoal.data.formats.recordio import write_recordio
from shoal.data.formats.tfrecord import write_tfrecord
from shoal.data.local import LocalDataset
from shoal.data.records import RecordList
from shoal.errors import ShoalError
from shoal.files import sync

_WRITERS = {"recordio": write_recordio, "tfrecord": write_tfrecord}
_ROW_GROUP_BYTES = 64 << 20


def check_target(format_: str, out: Path) -> None:
    if format_ not in (*_WRITERS, "parquet"):
        raise ShoalError(f"--to must be recordio, tfrecord or parquet, not {format_!r}.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ShoalError(f"{str(out)!r} is not an empty folder. Name a new one.")


def write_parts(dataset: LocalDataset, format_: str, out: Path, parts: int) -> int:
    """Return how many records were written. They keep their order."""
    if format_ == "parquet" and not dataset.reader.columns:
        raise ShoalError(
            f"Only tabular data can become Parquet, and these files are {dataset.format}."
        )
    with TemporaryDirectory(prefix=".shoal-", dir=out.absolute().parent) as scratch:
        (draft := Path(scratch, "parts")).mkdir()
        for part in range(parts):
            start, stop = (dataset.records * end // parts for end in (part, part + 1))
            path = draft / f"part-{part:0{max(5, len(str(parts)))}d}.{format_}"
            with path.open("wb") as file:
                if format_ == "parquet":
                    _write_parquet(file, dataset, start, stop)
                else:
                    _WRITERS[format_](file, _as_bytes(dataset, start, stop))
            sync(path)
        draft.replace(out)
    return dataset.records - dataset.reader.bad_count


def _as_bytes(dataset: LocalDataset, start: int, stop: int) -> Iterator[bytes]:
    for records, good in dataset.read(start, stop):
        if isinstance(records, RecordList):
            yield from (records.raw[at] for at in good)
        else:
            yield from map(encode_example, records.rows(good))


def _write_parquet(file: BinaryIO, dataset: LocalDataset, start: int, stop: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema, held = dataset.reader.columns.schema, list[Any]()
    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
        for records, good in dataset.read(start, stop):
            held.append(records.pick(good))
            if sum(batch.nbytes for batch in held) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held))
                held = []
        if held:
            writer.write_table(pa.Table.from_batches(held))
