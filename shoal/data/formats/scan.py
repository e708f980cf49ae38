"""What every format has in common: a pass over one file, and the notes that it leaves.

A format cuts a file into spans of whole records. Where the file cannot be entered in the middle, the
spans are written to a copy, and read from there.
"""

import codecs
import gzip
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedIOBase
from typing import Any, NamedTuple

from shoal.data import storage
from shoal.errors import ShoalError, whole_number

# A record is found by reading the span around it, so a span is about what a disk reads anyway.
SPAN_BYTES = 4096
READ_BYTES = 1 << 20
MOST_RECORD_BYTES = 64 << 20
MOST_BAD_RECORDS = 100_000  # in one file
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_ARCHIVES = {b"PK\x03\x04": "a zip archive", b"\xfd7zXZ\0": "xz", b"BZh91AY&SY": "bzip2"}


class Span(NamedTuple):
    data: bytes
    records: int


@dataclass
class Notes:
    copied: bool = False
    start: int = 0  # of the first span, in a file that is not copied
    bad: dict[int, str] = field(default_factory=dict)  # where and why, by record from 0
    facts: dict[str, Any] = field(default_factory=dict)  # for `shoal data inspect`
    floats: set[str] = field(default_factory=set)  # JSON's columns that have a fraction somewhere
    layout: str = ""  # the file's columns, if it has any
    # Of a file that is read by row group: the records of each, and the memory that all take.
    groups: list[int] = field(default_factory=list)
    group_bytes: int = 0


class Format(ABC):
    """Its constructor's keywords are its `format_options`. Derive from RecordFormat or ColumnFormat."""

    scan_bytes = 64 << 20  # the memory to allow for each scan that runs at once
    in_place: bool | None = (
        False  # whether to read it by row group. None if that depends on its size
    )

    def survey(self, path: str, size: int) -> tuple[Notes, int]:
        """In place of `scan`, for a format that has row groups: notes, and a checksum."""
        raise NotImplementedError

    @abstractmethod
    def scan(self, file: "Scan") -> Iterator[Span]:
        """The file's own bytes, back to back from `notes.start`, unless `notes.copied` is set first."""


class RecordFormat(Format):
    """Its records are runs of bytes."""

    @abstractmethod
    def split(self, spans: bytes) -> list[bytes]:
        """The records in some spans that follow one another."""

    def parse(self, record: bytes) -> Any:
        """What `decode` gets. Raises ValueError for a bad record."""
        return record

    def parser(self, notes: Sequence[Notes]) -> Callable[[bytes], Any]:
        """`parse`, in the light of all of the dataset's files."""
        return self.parse


class Scan:
    def __init__(self, path: str) -> None:
        self.path, self.notes = path, Notes()
        with storage.open_file(path) as file:
            raw = file.read(16)
        if kind := by_magic(raw, _ARCHIVES):
            raise self.refusal(f"is {kind}", "Unpack it, or compress it with gzip or zstd.")
        self.compression = by_magic(raw, _COMPRESSIONS)
        if self.compression:
            with self.stream() as stream:
                raw = read_up_to(stream, 16)
        self.head = raw  # unpacked

    @contextmanager
    def stream(self) -> Iterator[BufferedIOBase]:
        """The file's content, unpacked."""
        with storage.open_file(self.path) as file:
            if not self.compression:
                yield file
                return
            self.notes.copied, self.notes.facts["compression"] = True, self.compression
            try:
                if self.compression == "gzip":
                    yield gzip.GzipFile(fileobj=file)
                else:
                    import pyarrow

                    yield pyarrow.CompressedInputStream(file, "zstd")
            except (EOFError, zlib.error, OSError) as error:
                if is_the_storages(error):
                    raise
                where = "" if file.closed else f" before byte {file.tell()}"
                raise self.refusal(
                    f"is cut or corrupt{where} ({self.compression}: {error})", "Copy it again."
                ) from None

    def note_bad(self, record: int, reason: str) -> None:
        bad = self.notes.bad
        bad[record] = reason[:300]
        if len(bad) > MOST_BAD_RECORDS:
            raise self.refusal(
                f"has over {MOST_BAD_RECORDS:,} bad records. The first is at {next(iter(bad.values()))}",
                "Check its format and format_options.",
            )

    def refusal(self, what: str, remedy: str) -> ShoalError:
        return ShoalError(f"{self.path!r} {what.rstrip('.')}. {remedy}")

    def too_large(self, what: str, option: str, limit: int) -> ShoalError:
        return self.refusal(
            f"has {what} of over {limit} bytes",
            f"If that is right, raise format_options[{option!r}].",
        )


def is_the_storages(error: Exception) -> bool:
    """Decoders raise OSError for bad content too, but with no number."""
    return isinstance(error, ConnectionError | FileNotFoundError | PermissionError) or bool(
        getattr(error, "errno", None)
    )


def fingerprint(path: str) -> tuple[int, int]:
    """The file's size, and the CRC-32 of what follows any UTF-8 byte-order mark."""
    with storage.open_file(path) as file:
        size = len(first := file.read(READ_BYTES))
        crc = zlib.crc32(first.removeprefix(codecs.BOM_UTF8))
        while block := file.read(READ_BYTES):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return size, crc


def read_up_to(stream: BufferedIOBase, size: int) -> bytes:
    """In pieces, so that a size which a file only claims takes no memory."""
    first = stream.read(min(size, READ_BYTES))
    if len(first) in (0, size):
        return first
    pieces, size = [first], size - len(first)
    while size and (more := stream.read(min(size, READ_BYTES))):
        pieces.append(more)
        size -= len(more)
    return b"".join(pieces)


def byte_limit(name: str, value: object) -> int:
    return whole_number(name, value, 1, 2**40)


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ShoalError(f"{name} must be True or False, not {value!r}.")
    return value


def by_magic(head: bytes, names: Mapping[bytes, str]) -> str:
    return next((name for magic, name in names.items() if head.startswith(magic)), "")
