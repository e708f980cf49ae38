"""A stream's segments, in the job's folder. The log never rolls back.

An entry is put only if it is absent, by a master that has read all earlier ones. So masters agree on
it, deposed ones too, and no file is in two entries.
"""

import secrets
import struct
import zlib
from contextlib import suppress

from shoal.cluster.store.messages import decode, encode
from shoal.data.index import remove_indexes
from shoal.data.stream.taken import TakenFiles
from shoal.errors import ShoalError, StorageError
from shoal.files import Location, create, make_folder, names_if_any, remove_folder, replacing
from shoal.proto.job_pb2 import Segment

_STREAMS, _SEGMENTS, _INDEXES, _SUMMARY = "streams", "segments", "indexes", "taken.bin"
_SUMMARY_EVERY = 64  # segments, which is the most that a new master reads
_SUMMARY_HEADER = struct.Struct("<II")  # the segments that it covers, and its CRC-32


def begin_stream(job_dir: Location) -> str:
    """Make the folder of a new one, and return its name."""
    name = f"{_STREAMS}/{secrets.token_hex(4)}"
    for folder in (_STREAMS, name, f"{name}/{_SEGMENTS}", f"{name}/{_INDEXES}"):
        make_folder(job_dir / folder)
    return name


def read_segment(folder: Location, number: int) -> Segment:
    """Raises FileNotFoundError."""
    path = _entry(folder, number)
    with suppress(ValueError):
        if (segment := decode(path.read_bytes(), Segment)).number == number:
            return segment
    raise ShoalError(f"{str(path)!r} is damaged, so the stream cannot go on. Restore it.")


class Log:
    """Each method raises OSError while the storage is away."""

    def __init__(self, job_dir: Location, name: str) -> None:
        self.folder, self._name = job_dir / name, name
        self.last, self.taken = Segment(), TakenFiles()
        self._summarized = 0

    def catch_up(self, least: int) -> None:
        """Read what other masters have written. The job has seen segment `least`."""
        if not self.last.number:
            self._read_summary()
        with suppress(FileNotFoundError):
            while True:
                self._take_in(self.read(self.last.number + 1))
        if self.last.number < least or not (self.folder / _SEGMENTS).exists():
            missing = _entry(self.folder, self.last.number + 1)
            raise StorageError(f"Cannot see the stream's log, at {str(missing)!r}.")

    def read(self, number: int) -> Segment:
        return self.last if number == self.last.number else read_segment(self.folder, number)

    def next_home(self) -> str:
        """Where the next segment's files are indexed, within the job's folder."""
        return f"{self._name}/{_INDEXES}/{self.last.number + 1}"

    def append(self, segment: Segment) -> bool:
        """False if another master has put its own there first, which is then `last`."""
        create(_entry(self.folder, segment.number), encode(segment))
        self._take_in(self.read(segment.number))
        if self.last.number >= self._summarized + _SUMMARY_EVERY:
            self.summarize()
        return self.last == segment

    def summarize(self) -> None:
        packed, number = self.taken.packed(), self.last.number
        with replacing(self.folder / _SUMMARY) as file:
            file.write(_SUMMARY_HEADER.pack(number, zlib.crc32(packed, number)) + packed)
        self._summarized = number

    def prune(self, through: int) -> None:
        """Remove the indexes and copies of the first segments. A replay would make them again."""
        for name in names_if_any(self.folder / _INDEXES):
            if name.isdecimal() and int(name) <= through:
                remove_indexes(self.folder / _INDEXES / name)
                remove_folder(self.folder / _INDEXES / name)

    def _take_in(self, segment: Segment) -> None:
        self.taken.add([file.path for file in segment.files], segment.versions)
        self.last = segment

    def _read_summary(self) -> None:
        """It only saves time: without it, all entries are read."""
        with suppress(FileNotFoundError, struct.error):
            stored = (self.folder / _SUMMARY).read_bytes()
            number, crc = _SUMMARY_HEADER.unpack_from(stored)
            if zlib.crc32(packed := stored[_SUMMARY_HEADER.size :], number) == crc:
                self.last, self.taken = self.read(number), TakenFiles(packed)
                self._summarized = number


def _entry(folder: Location, number: int) -> Location:
    return folder / _SEGMENTS / f"{number:08d}.json"
