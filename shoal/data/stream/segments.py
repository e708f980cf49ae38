"""From files that are ready to a segment, and from a segment to its records."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shoal.data import storage
from shoal.data.catalog import Catalog
from shoal.data.formats.registry import format_of, guess_format
from shoal.data.index import check_unchanged, index_files
from shoal.data.plan import Plan
from shoal.data.reader import Reader
from shoal.data.records import Records
from shoal.data.sizes import make_plan
from shoal.data.stream.arrivals import Found
from shoal.errors import ShoalError, StorageError, as_storage_error
from shoal.files import Location
from shoal.proto.job_pb2 import Data, DataFile, Segment, Spec, Taken

_MOST_REASON_CHARACTERS = 1000


class Examination:
    """Makes the segment that follows `last`, of those files that are sound and fit the stream.

    It raises OSError while the storage is away, and ShoalError for what is no one file's fault.
    """

    def __init__(
        self, spec: Spec, last: Segment, job_dir: Location, home: str, max_bad_records: int
    ) -> None:
        self._spec, self._last, self._max_bad_records = spec, last, max_bad_records
        self._home = job_dir / home
        self._segment = Segment(
            number=last.number + 1,
            home=home,
            format=spec.data.format or last.format,
            columns=last.columns,
            before=last.after,
        )
        self._candidates: dict[str, Found] = {}
        self.unusable: dict[Found, str] = {}  # why, or "" if it only has no records

    def segment_of(self, files: Sequence[Found]) -> Segment | None:
        """A file that is neither in it nor `unusable` has just changed or gone."""
        self._candidates = {file.path: file for file in files}
        self._check_each(self._check_name)
        if not self._spec.data.format:
            self._keep_one_format()
        indexed = self._index() if self._candidates else {}
        if not self._last.number and indexed:
            self._choose_columns(list(indexed.values()))
        self._check_each(lambda path: self._admit(indexed[path]))
        return self._complete() if self._segment.files else None

    def _check_each(self, check: Callable[[str], object]) -> None:
        for path in list(self._candidates):
            with self._blaming(path):
                check(path)

    @contextmanager
    def _blaming(self, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever a damaged file makes a parser raise
            reason = str(error) if isinstance(error, ShoalError) else f"{path!r}: {error!r}"
            try:
                with suppress(UnicodeError), storage.open_file(path) as file:
                    file.read(1)
            except FileNotFoundError:
                del self._candidates[path]
                return
            except OSError as cause:
                if not storage.is_refusal(cause):
                    raise
                reason = f"Cannot read {path!r}: {cause}. Check its rights."
            else:
                if isinstance(error, OSError):
                    raise
            self.unusable[self._candidates.pop(path)] = reason[:_MOST_REASON_CHARACTERS]

    def _check_name(self, path: str) -> None:
        if path != path.encode(errors="replace").decode():
            raise ShoalError(f"The name of {path!r} is not UTF-8. Rename the file.")

    def _keep_one_format(self) -> None:
        formats: dict[str, str] = {}
        self._check_each(lambda path: formats.setdefault(path, guess_format([path])))
        segment = self._segment
        # Any text passes for lines, and so they lose a tie.
        votes = [
            (count, name != "lines", name) for name, count in Counter(formats.values()).items()
        ]
        segment.format = segment.format or max(votes, default=(0, False, ""))[2]
        for path, name in formats.items():
            if name != segment.format:
                self.unusable[self._candidates.pop(path)] = (
                    f"{path!r} looks like {name}, but the stream is {segment.format}."
                )

    def _index(self) -> dict[str, DataFile]:
        indexed: dict[str, DataFile] = {}
        # Parquet is copied by default, since only that shows whether all of it can be read.
        like = [DataFile(in_place=bool(format_of(self._data()).in_place))]
        self._home.mkdir(exist_ok=True)

        def index(*paths: str) -> None:
            spec = Spec(data=self._data(paths))
            files = index_files(spec, self._home, like=like, read_before=True)
            indexed.update(zip(paths, files, strict=True))

        try:
            index(*self._candidates)
        except Exception:  # one at a time, each error is some file's
            self._check_each(index)
        for path, file in list(indexed.items()):
            if not file.records or file.size != self._candidates[path].size:
                self.unusable[self._candidates.pop(path)] = ""
                del indexed[path]
        return indexed

    def _choose_columns(self, files: list[DataFile]) -> None:
        """The stream has those that most of its first files have, so that a stray one sets none."""
        alike: dict[frozenset[str], list[DataFile]] = {}
        for file in files:
            with self._blaming(file.path):
                if columns := self._reader([file]).columns:
                    alike.setdefault(frozenset(columns.schema.names), []).append(file)
        if alike:
            most = max(alike.values(), key=lambda each: (len(each), sum(f.size for f in each)))
            self._segment.columns = self._reader(most).columns.as_layout()

    def _admit(self, file: DataFile) -> None:
        reader = self._reader([file])
        if reader.bad_count > (most := self._max_bad_records):
            raise ShoalError(
                f"{file.path!r} has more than max_bad_records={most} bad records. The first is at "
                f"{next(reader.bad_records())[1]}"
            )
        if reader.columns:
            self._segment.columns = reader.columns.as_layout(self._segment.columns)
        self._segment.files.append(file)

    def _complete(self) -> Segment:
        segment, last = self._segment, self._last
        found = [self._candidates[file.path] for file in segment.files]
        segment.versions.extend(file.version for file in found)
        newest = max(last.after.newest, *(file.time or time.time() for file in found))
        segment.after.CopyFrom(Taken(files=last.after.files + len(found), newest=newest))
        spec = copy(self._spec)
        spec.data.ClearField("watched")  # it is planned like a Dataset
        segment.plan.CopyFrom(make_plan(spec, segment.files, self._reader(segment.files).groups))
        segment.plan.first_epoch, segment.plan.first_step = last.number, last.last_step
        segment.last_step = Plan(spec, segment.plan).start_of(segment.number)
        return segment

    def _data(self, paths: Sequence[str] = ()) -> Data:
        return _data_of(self._spec.data, self._segment, paths)

    def _reader(self, files: Sequence[DataFile]) -> Reader:
        part = Segment(number=self._segment.number, columns=self._segment.columns, files=files)
        return Reader(self._data(), Catalog.of_segment(part), self._home)


class SegmentReader:
    """It opens nothing before its first read, so a segment that is trained needs no files."""

    def __init__(self, stream: Data, segment: Segment, job_dir: Location) -> None:
        self._data = _data_of(stream, segment, [file.path for file in segment.files])
        self._segment, self._home = copy(segment), job_dir / segment.home

    def read(self, records: NDArray[np.int64]) -> Records:
        try:
            return self._reader.read(records)
        except StorageError:  # the job may have gone back further than it has kept indexes for
            self._index_again()
            return self._reader.read(records)

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._data, Catalog.of_segment(self._segment), self._home)

    def _index_again(self) -> None:
        segment = self._segment
        for file in segment.files:
            with as_storage_error(f"{file.path!r}, which segment {segment.number} still needs"):
                storage.version(file.path)
        with as_storage_error("the dataset's index"):
            self._home.mkdir(exist_ok=True)
        files = index_files(Spec(data=self._data), self._home, like=segment.files, read_before=True)
        check_unchanged(segment.files, files)
        for stored, file in zip(segment.files, files, strict=True):
            stored.index = file.index
        vars(self).pop("_reader", None)


def _data_of(stream: Data, segment: Segment, paths: Sequence[str]) -> Data:
    data = copy(stream)
    data.format, data.files[:] = segment.format, paths
    return data
