"""Record counts, sparse offsets and checksums of a dataset's files, cached in the job's folder.

A file's index is its header, and then an entry for each span and one for the end: records so far,
byte offset, and the CRC-32 so far. Any two entries check the spans between them.
"""

import hashlib
import os
import secrets
import time
import zlib
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shoal.data import storage
from shoal.data.formats.registry import format_of, refuse_binary_as_text
from shoal.data.formats.scan import Format, Notes, Scan, fingerprint
from shoal.data.formats.text import RestartError
from shoal.errors import JobMismatchError, ShoalError, StorageError, as_storage_error
from shoal.files import sync
from shoal.process import cgroups, memory
from shoal.proto import job_pb2

RECORDS, OFFSET, CRC = range(3)
_ENTRY_BYTES = 3 * 8
_VERSION = 3
_THREADS = 8
_MAPPED_FROM_BYTES = 1 << 16
_STALE_DRAFT_SECONDS = 3600


class Header(NamedTuple):
    notes: Notes
    version: storage.Version
    crc32: int  # of the file, as `fingerprint` gives it
    entries: int


def index_files(
    data: job_pb2.Data, job_dir: Path, *, read_before: bool = False
) -> list[job_pb2.DataFile]:
    """A file that is missing or forbidden is bad input, unless the job has `read_before`."""
    if not data.files:
        return []
    with as_storage_error("the dataset's index"):
        (job_dir / "index").mkdir(exist_ok=True)
    for draft in (job_dir / "index").glob(".*"):  # of a process that was killed
        with suppress(OSError):
            if draft.stat().st_mtime < time.time() - _STALE_DRAFT_SECONDS:
                draft.unlink()
    # More threads than cores help only to wait for a network.
    threads = _THREADS if storage.is_url(data.files[0]) else min(_THREADS, cgroups.cores())
    format_ = format_of(data)
    threads = max(1, min(threads, memory.default_limit() // format_.scan_bytes))
    index = partial(_index_file, data, format_, job_dir, read_before)
    with ThreadPoolExecutor(threads) as pool:  # at an error, `map` cancels what has not begun
        return list(pool.map(index, data.files))


def copy_path(job_dir: Path, name: str) -> Path:
    return job_dir / "index" / f"{name}.copy"


def load_header(job_dir: Path, name: str) -> Header:
    with (job_dir / "index" / name).open("rb") as file:
        return msgspec.json.decode(file.readline(), type=Header)


def load_entries(job_dir: Path, name: str, count: int) -> NDArray[np.int64]:
    # Raw rather than .npy: np.load parses with `ast`, which Python 3.11 cannot do in two threads.
    with open(os.path.join(job_dir, "index", name), "rb", buffering=0) as file:
        start = file.seek(-_ENTRY_BYTES * count, os.SEEK_END)
        if _ENTRY_BYTES * count < _MAPPED_FROM_BYTES:
            return np.frombuffer(file.read(), "<i8").reshape(-1, 3)
        return np.asarray(np.memmap(file, "<i8", "r", start, (count, 3)))


def check_unchanged(then: Sequence[job_pb2.DataFile], now: Sequence[job_pb2.DataFile]) -> None:
    for old, new in zip(then, now, strict=True):
        if (old.size, old.records, old.crc32) != (new.size, new.records, new.crc32):
            raise JobMismatchError(
                f"{old.path!r} has changed since the job's checkpoint: it had {old.records} records "
                f"in {old.size} bytes with CRC-32 {old.crc32:08x}, and has {new.records} in "
                f"{new.size} with {new.crc32:08x}. Restore the file, or start a new job with "
                "another --job and --dir."
            )


def _index_file(
    data: job_pb2.Data, format_: Format, job_dir: Path, read_before: bool, path: str
) -> job_pb2.DataFile:
    try:
        version = storage.version(path)
        key = (_VERSION, path, version, data.format, sorted(data.format_options.items()))
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        if not (header := _cached(job_dir, name)):
            refuse_binary_as_text(data.format, file := Scan(path))
            header = _scan(file, version, format_, job_dir, name)
        records = int(load_entries(job_dir, name, 1)[0, RECORDS])
    except OSError as error:
        kind = ShoalError if storage.is_refusal(error) and not read_before else StorageError
        raise kind(
            f"Cannot index {path!r}: {error}. Every role must be able to read the dataset, and to "
            "write the job's folder, with room for a copy."
        ) from None
    return job_pb2.DataFile(
        path=path, size=version.size, records=records, crc32=header.crc32, index=name
    )


def _cached(job_dir: Path, name: str) -> Header | None:
    """None also for what a loss of power has cut short."""
    try:
        with (job_dir / "index" / name).open("rb") as file:
            header = msgspec.json.decode(file.readline(), type=Header)
            whole = file.tell() + _ENTRY_BYTES * header.entries == os.fstat(file.fileno()).st_size
        if whole and header.notes.copied:
            size = int(load_entries(job_dir, name, 1)[0, OFFSET])
            whole = not size or copy_path(job_dir, name).stat().st_size == size
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return None
    return header if whole else None


def _scan(
    file: Scan, version: storage.Version, format_: Format, job_dir: Path, name: str
) -> Header:
    draft = job_dir / "index" / f".{secrets.token_hex(8)}"
    try:
        try:
            entries = _cut_into_spans(file, format_, draft)
        except RestartError:
            file.notes = Notes(facts=file.notes.facts)
            entries = _cut_into_spans(file, format_, draft)
        notes = file.notes
        # Spans that are read in place cover all that the fingerprint does.
        crc = fingerprint(file.path)[1] if notes.copied else int(entries[-1, CRC])
        if storage.version(file.path) != version:
            raise file.refusal("changed while it was being indexed", "Wait until it is written.")
        if not notes.copied:
            entries[:, OFFSET] += notes.start
        elif entries[-1, OFFSET]:
            # Small ones may be thousands, and their spans are checked.
            if entries[-1, OFFSET] > 1 << 24:
                sync(draft)
            draft.replace(copy_path(job_dir, name))
        text = msgspec.json.encode(header := Header(notes, version, crc, len(entries)))
        line = text + b" " * (7 - len(text) % 8) + b"\n"  # so that the entries are aligned
        # Not synced: it is only a cache, and a dataset may have thousands of files.
        draft.write_bytes(line + entries.astype("<i8").tobytes())
        draft.replace(draft.with_name(name))
        return header
    finally:
        draft.unlink(missing_ok=True)


def _cut_into_spans(file: Scan, format_: Format, draft: Path) -> NDArray[np.int64]:
    entries, records, length, crc = array("q", (0, 0, 0)), 0, 0, 0
    with ExitStack() as stack:
        copy = None
        for data, count in format_.scan(file):
            if file.notes.copied:
                copy = copy or stack.enter_context(draft.open("wb"))
                copy.write(data)
            records, length, crc = records + count, length + len(data), zlib.crc32(data, crc)
            entries.extend((records, length, crc))
    return np.frombuffer(entries, np.int64).reshape(-1, 3)
