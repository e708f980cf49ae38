"""Record counts, sparse offsets and checksums of a dataset's files, cached in the job's folder.

A file's index is its header, and then an entry for each span and one for the end: records so far,
byte offset, and the CRC-32 so far. Any two entries check the spans between them.
"""

import hashlib
import os
import time
import zlib
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shoal import urls
from shoal.data import storage
from shoal.data.formats.registry import format_of, refuse_binary_as_text
from shoal.data.formats.scan import Format, Notes, Scan, fingerprint
from shoal.data.formats.text import RestartError
from shoal.errors import JobMismatchError, ShoalError, StorageError, as_storage_error
from shoal.files import Location, fetch, remove_folder, replacing
from shoal.process import cgroups, memory
from shoal.proto import job_pb2

RECORDS, OFFSET, CRC = range(3)
_ENTRY_BYTES = 3 * 8
_FOLDER, _VERSION = "index", 4
THREADS = 8
_IN_PLACE_FROM_BYTES = 256 << 20
_MAPPED_FROM_BYTES = 1 << 16
_STALE_DRAFT_SECONDS = 3600


class Header(NamedTuple):
    notes: Notes
    version: storage.Version
    crc32: int  # of the file, as `fingerprint` gives it
    entries: int
    records: int
    copy_bytes: int


def index_files(
    spec: job_pb2.Spec,
    job_dir: Location,
    *,
    like: Sequence[job_pb2.DataFile] = (),
    read_before: bool = False,
) -> list[job_pb2.DataFile]:
    """A file that is missing or forbidden is bad input, unless the job has `read_before`.

    Parquet is read in place if the files that these should be `like` were.
    """
    if not (data := spec.data).files:
        return []
    with as_storage_error("the dataset's index"):
        (folder := job_dir / _FOLDER).mkdir(exist_ok=True)
    for draft in folder.glob(".*") if isinstance(folder, Path) else ():  # of a killed process
        with suppress(OSError):
            if draft.stat().st_mtime < time.time() - _STALE_DRAFT_SECONDS:
                draft.unlink()
    format_ = format_of(data)
    in_place = (
        like[0].in_place if like else not spec.record_epochs and _suits_in_place(data, format_)
    )
    # More threads than cores help only to wait for a network.
    threads = THREADS if urls.is_url(data.files[0]) else min(THREADS, cgroups.cores())
    if not in_place:
        threads = max(1, min(threads, memory.default_limit() // format_.scan_bytes))
    index = partial(_index_file, data, format_, job_dir, in_place, read_before)
    with ThreadPoolExecutor(threads) as pool:  # at an error, `map` cancels what has not begun
        return list(pool.map(index, data.files))


def remove_indexes(job_dir: Location) -> None:
    remove_folder(job_dir / _FOLDER)


def copy_path(job_dir: Location, name: str) -> Location:
    return job_dir / _FOLDER / f"{name}.copy"


def load_header(job_dir: Location, name: str) -> Header:
    with storage.open_file(str(job_dir / _FOLDER / name)) as file:
        return msgspec.json.decode(file.readline(), type=Header)


def load_entries(job_dir: Location, name: str, count: int) -> NDArray[np.int64]:
    # Raw rather than .npy: np.load parses with `ast`, which Python 3.11 cannot do in two threads.
    with fetch(job_dir / _FOLDER / name) as file:
        start = file.seek(-_ENTRY_BYTES * count, os.SEEK_END)
        if _ENTRY_BYTES * count < _MAPPED_FROM_BYTES:
            return np.frombuffer(file.read(), "<i8").reshape(-1, 3)
        return np.asarray(np.memmap(file, "<i8", "r", start, (count, 3)))


def check_unchanged(then: Sequence[job_pb2.DataFile], now: Sequence[job_pb2.DataFile]) -> None:
    """They may have moved."""
    for old, new in zip(then, now, strict=True):
        if (old.size, old.records, old.crc32) != (new.size, new.records, new.crc32):
            what = "has changed since the job's checkpoint"
            what = what if old.path == new.path else f"is not the job's {old.path!r}"
            raise JobMismatchError(
                f"{new.path!r} {what}: it had {old.records} records in {old.size} bytes with CRC-32 "
                f"{old.crc32:08x}, and has {new.records} in {new.size} with {new.crc32:08x}. Restore "
                "the file, or start a new job with another --job and --dir."
            )


def _suits_in_place(data: job_pb2.Data, format_: Format) -> bool:
    if format_.in_place is not None:
        return format_.in_place
    if any(map(urls.is_url, data.files)):
        return True
    with as_storage_error("the dataset"):
        return sum(map(os.path.getsize, filter(os.path.exists, data.files))) >= _IN_PLACE_FROM_BYTES


def _index_file(
    data: job_pb2.Data,
    format_: Format,
    job_dir: Location,
    in_place: bool,
    read_before: bool,
    path: str,
) -> job_pb2.DataFile:
    try:
        version = storage.version(path)
        key = (_VERSION, path, version, data.format, sorted(data.format_options.items()), in_place)
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        if not (header := _cached(job_dir, name)) and in_place:
            notes, crc = format_.survey(path, version.size)
            header = Header(notes, version, crc, 0, sum(notes.groups), 0)
            _store(job_dir, name, header, b"")
        elif not header:
            refuse_binary_as_text(data.format, file := Scan(path))
            # A stream must get through a segment whatever becomes of its files.
            file.notes.copied |= bool(data.watched)
            header = _scan(file, version, format_, job_dir, name)
    except OSError as error:
        kind = ShoalError if storage.is_refusal(error) and not read_before else StorageError
        raise kind(
            f"Cannot index {path!r}: {error}. Every role must be able to read the dataset, and to "
            "write the job's folder, with room for a copy."
        ) from None
    return job_pb2.DataFile(
        path=path,
        size=version.size,
        records=header.records,
        crc32=header.crc32,
        index=name,
        in_place=in_place,
    )


def _cached(job_dir: Location, name: str) -> Header | None:
    """None also for what a loss of power has cut short."""
    try:
        with storage.open_file(str(job_dir / _FOLDER / name)) as file:
            header = msgspec.json.decode(file.readline(), type=Header)
            whole = file.tell() + _ENTRY_BYTES * header.entries == file.seek(0, os.SEEK_END)
        if whole and header.copy_bytes:
            whole = storage.version(str(copy_path(job_dir, name))).size == header.copy_bytes
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return None
    return header if whole else None


def _scan(
    file: Scan, version: storage.Version, format_: Format, job_dir: Location, name: str
) -> Header:
    with ExitStack() as whole:
        open_copy = cache(lambda: whole.enter_context(_writing(copy_path(job_dir, name))))
        copied = file.notes.copied
        try:
            entries = _cut_into_spans(file, format_, open_copy)
        except RestartError:
            file.notes = Notes(copied, facts=file.notes.facts)
            entries = _cut_into_spans(file, format_, open_copy)
        notes, (records, length, crc) = file.notes, entries[-1].tolist()
        # Spans that are read in place cover all that the fingerprint does.
        crc = fingerprint(file.path)[1] if notes.copied else crc
        if storage.version(file.path) != version:
            raise file.refusal("changed while it was being indexed", "Wait until it is written.")
    if not notes.copied:
        entries[:, OFFSET] += notes.start
    header = Header(notes, version, crc, len(entries), records, length * notes.copied)
    _store(job_dir, name, header, entries.astype("<i8").tobytes())
    return header


def _store(job_dir: Location, name: str, header: Header, entries: bytes) -> None:
    text = msgspec.json.encode(header)
    with _writing(job_dir / _FOLDER / name) as file:
        file.write(text + b" " * (7 - len(text) % 8) + b"\n" + entries)  # so that they are aligned


def _writing(path: Location) -> AbstractContextManager[BinaryIO]:
    # Small ones are not synced: they may be thousands, and are only a cache that is checked.
    return replacing(path, synced_from=1 << 24)


def _cut_into_spans(
    file: Scan, format_: Format, open_copy: Callable[[], BinaryIO]
) -> NDArray[np.int64]:
    entries, records, length, crc = array("q", (0, 0, 0)), 0, 0, 0
    for data, count in format_.scan(file):
        if file.notes.copied:
            if not length:  # an earlier try may have begun it
                open_copy().seek(0)
                open_copy().truncate()
            open_copy().write(data)
        records, length, crc = records + count, length + len(data), zlib.crc32(data, crc)
        entries.extend((records, length, crc))
    return np.frombuffer(entries, np.int64).reshape(-1, 3)
