"""A folder of numbered TFRecord files, of which only the last one grows."""

import re
from collections.abc import Iterable, Iterator

from shoal.data.formats.tfrecord import whole_records, write_tfrecord
from shoal.files import Location, appending, names_if_any, read_from
from shoal.urls import Url

_MOST_REWRITTEN_BYTES = 1 << 18


class Appender:
    """Each has files of its own, so a deposed master can add only to one that readers have left."""

    def __init__(self, job_dir: Location, folder: Location, prefix: str) -> None:
        self._job_dir, self.folder, self._prefix = job_dir, folder, prefix
        self._path: Location | None = None

    @property
    def begins_file(self) -> bool:
        """Whether the next records will."""
        return not self._path

    def end_file(self) -> None:
        self._path = None

    def append(self, records: Iterable[bytes]) -> None:
        # After an error the file ends too, since nobody could read past half a record.
        path, self._path = self._path or self._new_path(), None
        with appending(path) as file:
            write_tfrecord(file, records)
            size = file.tell()
        if size <= _MOST_REWRITTEN_BYTES or not isinstance(path, Url):
            self._path = path

    def _new_path(self) -> Location:
        for folder in (self.folder.parent, self.folder):
            if folder != self._job_dir:  # which may be a mount that is away
                folder.mkdir(exist_ok=True)
        number = max((number for number, _ in _files(self.folder)), default=0) + 1
        return self.folder / f"{self._prefix}.{number:010d}.shoal"  # so they sort by name too


class Tail:
    """Reads each record once."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._number, self._offset = folder, 0, 0

    def read(self) -> Iterator[bytes]:
        """Those that have come since the last call. Raises OSError."""
        for number, name in _files(self._folder):
            if number >= self._number:
                offset = self._offset * (number == self._number)
                records, size = whole_records(read_from(self._folder / name, offset))
                self._number, self._offset = number, offset + size
                yield from records


def _files(folder: Location) -> list[tuple[int, str]]:
    found = (re.fullmatch(r".*\.([0-9]+)\.shoal", name) for name in names_if_any(folder))
    return sorted((int(match[1]), match[0]) for match in found if match)
