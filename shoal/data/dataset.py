"""The user's description of a dataset."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shoal.data.formats.registry import guess_format, make_format
from shoal.data.local import LocalDataset
from shoal.data.paths import PathLike, find_files
from shoal.errors import ShoalError, whole_number
from shoal.proto import job_pb2

_TYPE_NAMES = {repr(int): "int64", repr(float): "float64", repr(str): "string", repr(bool): "bool"}


class FileData:
    """What a Dataset and a Stream have in common."""

    def __init__(
        self,
        batch_size: int,
        decode: Callable[[Any], Any] | None,
        shuffle: bool,
        format_options: Mapping[str, Any] | None,
        max_bad_records: int,
    ) -> None:
        if decode is not None and not callable(decode):
            raise ShoalError(f"decode must be a function of a batch's records, not {decode!r}.")
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.max_bad_records = whole_number("max_bad_records", max_bad_records, 0)
        self.format_options = dict(format_options or {})
        if isinstance(types := self.format_options.get("column_types"), Mapping):
            # A spec is JSON, so types go by name.
            named = {name: _TYPE_NAMES.get(repr(kind), str(kind)) for name, kind in types.items()}
            self.format_options["column_types"] = named
        self.decode = decode
        self.shuffle = bool(shuffle)

    def _describe(self) -> job_pb2.Data:
        options = {name: json.dumps(v, default=int) for name, v in self.format_options.items()}
        return job_pb2.Data(
            format_options=options, batch_size=self.batch_size, shuffle=self.shuffle
        )


class Dataset(FileData):
    """Records in files, cut into batches.

    Args:
        files: A path, glob, folder or fsspec URL, or a list of them.
        format: "lines", "csv", "tsv", "jsonl", "parquet", "tfrecord" or "recordio". By default, what
            the files' extensions or first bytes say.
        batch_size: Records in a batch. Only an epoch's last batch is short.
        decode: Turns a batch's records, a list or a RecordBatch, into what the loop gets.
        shuffle: Whether each epoch has a new order, drawn from the trainer's seed.
        drop_last: Whether to leave out an epoch's short last batch.
        format_options: Settles what a file leaves open, such as `header`, and sets limits.
        max_bad_records: How many different records may be left out because they cannot be decoded.
    """

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        *,
        format: str | None = None,
        batch_size: int,
        decode: Callable[[Any], Any] | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        format_options: Mapping[str, Any] | None = None,
        max_bad_records: int = 0,
    ) -> None:
        super().__init__(batch_size, decode, shuffle, format_options, max_bad_records)
        self.files = find_files(files)
        self.format = guess_format(self.files) if format is None else format
        self.drop_last = bool(drop_last)
        make_format(self.format, self.format_options)

    def __iter__(self) -> Iterator[Any]:
        """The decoded batches in the files' order, outside any job."""
        with TemporaryDirectory() as scratch:
            local = LocalDataset(describe(self), Path(scratch), checked=False)
            local.reader.check_bad(self.max_bad_records)
            stop = local.records - local.records % self.batch_size * self.drop_last
            for records, first in local.batches(self.batch_size, stop):
                try:
                    batch = self.decode(records) if self.decode else records
                except Exception as error:
                    error.add_note(f"It was decoding the batch that begins at {first}.")
                    raise
                yield batch

    def _describe(self) -> job_pb2.Data:
        data = job_pb2.Data(format=self.format, files=self.files, drop_last=self.drop_last)
        data.MergeFrom(super()._describe())
        return data


def describe(data: FileData) -> job_pb2.Data:
    """Its share of the spec."""
    return data._describe()
