"""Record counts, sparse offsets and checksums of a dataset's files, cached in the job's folder.

A file's index has a row for each span and one for the end: records so far, byte offset, and the
CRC-32 so far. The last row is the file's fingerprint, and two neighbours check the span between.
"""

import hashlib
import os
import secrets
import zlib
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoal.data.formats import format_of
from shoal.errors import JobMismatchError, ShoalError
from shoal.proto import job_pb2

RECORDS, OFFSET, CRC = range(3)
_VERSION = 1
_THREADS = 8


def index_files(data: job_pb2.Data, job_dir: Path) -> list[job_pb2.DataFile]:
    if not data.files:
        return []
    (job_dir / "index").mkdir(exist_ok=True)
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda path: _index_file(path, data, job_dir), data.files))


def load_index(job_dir: Path, name: str) -> NDArray[np.int64]:
    # Raw rather than .npy: np.load parses with `ast`, which Python 3.11 cannot do in two threads.
    return np.asarray(np.memmap(job_dir / "index" / name, "<i8", "r")).reshape(-1, 3)


def check_unchanged(then: Sequence[job_pb2.DataFile], now: Sequence[job_pb2.DataFile]) -> None:
    for old, new in zip(then, now, strict=True):
        if (old.size, old.records, old.crc32) != (new.size, new.records, new.crc32):
            raise JobMismatchError(
                f"{old.path!r} has changed since the job's checkpoint: it had {old.records} records "
                f"in {old.size} bytes with CRC-32 {old.crc32:08x}, and has {new.records} in "
                f"{new.size} with {new.crc32:08x}. Restore the file, or start a new job with "
                "another --job and --dir."
            )


def _index_file(path: str, data: job_pb2.Data, job_dir: Path) -> job_pb2.DataFile:
    try:
        stat = os.stat(path)
        options = sorted(data.format_options.items())
        key = (_VERSION, path, stat.st_size, stat.st_mtime_ns, data.format, options)
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        rows = _cached(job_dir, name, stat.st_size)
        if rows is None:
            rows = _scan(path, data)
            # Not synced: it is only a cache, and a dataset may have thousands of files.
            draft = job_dir / "index" / f".{secrets.token_hex(8)}"
            draft.write_bytes(rows.astype("<i8").tobytes())
            draft.replace(draft.with_name(name))
    except OSError as error:
        raise ShoalError(
            f"Cannot index {path!r}: {error}. Every role must be able to read the dataset and "
            "write the job's folder."
        ) from None
    records, size, crc = rows[-1].tolist()
    return job_pb2.DataFile(path=path, size=size, records=records, crc32=crc, index=name)


def _cached(job_dir: Path, name: str, size: int) -> NDArray[np.int64] | None:
    """None also for what a loss of power has cut short."""
    try:
        rows = load_index(job_dir, name)
    except (FileNotFoundError, ValueError):
        return None
    return rows if rows[-1, OFFSET] == size else None


def _scan(path: str, data: job_pb2.Data) -> NDArray[np.int64]:
    format_ = format_of(data)
    rows, records, length, crc = array("q", (0, 0, 0)), 0, 0, 0
    with open(path, "rb") as file:
        for span in format_.spans(file):
            records += len(format_.split(span))
            length += len(span)
            crc = zlib.crc32(span, crc)
            rows.extend((records, length, crc))
        before_first_span = file.tell() - length
    table = np.array(rows, np.int64).reshape(-1, 3)
    table[:, OFFSET] += before_first_span
    return table
