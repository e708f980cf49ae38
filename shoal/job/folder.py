"""The job's folder: making it, and keeping other jobs out of it."""

import errno
import fcntl
import fnmatch
import hashlib
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.errors import PASSING_ERRNOS, ShoalError, StorageError, as_storage_error
from shoal.process import forks

MODEL_FILE = "model.safetensors"
STAGES = "stages"
_LOCKS = ".locks"
_CLOCK_FILES = (Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/timens_offsets"))
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def new_folder() -> Path:
    return Path("shoal-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").resolve()


def stage_folder(job_dir: Path | str, stage: int) -> Path:
    """Where a stage has its checkpoints, model and logs."""
    return Path(job_dir, STAGES, str(stage + 1)) if stage else Path(job_dir)


def prepare_folder(job_dir: Path) -> None:
    try:
        (job_dir / _LOCKS).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=job_dir, buffering=0) as probe:
            probe.write(b"?")
    except OSError as error:
        raise (StorageError if error.errno in PASSING_ERRNOS else ShoalError)(
            f"Cannot write to the job's folder {str(job_dir)!r}: {error.strerror}. "
            "Choose another with --dir or Trainer(dir=...)."
        ) from None


@contextmanager
def claim_folder(job_dir: Path, kind: str, owner: str) -> Iterator[None]:
    """Keep out processes of this kind that have another owner. A claim ends with its process."""
    mine = job_dir / _LOCKS / f"{kind}-{owner}"
    with mine.open("a+b", buffering=0) as held, forks.in_children(held.close):
        with _gate(job_dir):
            if _claims(job_dir, kind) - {mine.name}:
                raise ShoalError(
                    f"Another job is running in {str(job_dir)!r}. End it with `shoal stop`, or "
                    "choose another --dir."
                )
            fcntl.flock(held, fcntl.LOCK_SH)
            held.truncate(0)
            with suppress(OSError):  # a full disk must not keep a master from taking over
                held.write(f"{_clock()} {socket.gethostname()}".encode())
        yield


def other_machine_using(job_dir: Path) -> str | None:
    """The name of a host other than this one whose launcher or master has a claim there."""
    with as_storage_error(f"the job's folder {str(job_dir)!r}"), _gate(job_dir):
        for name in _claims(job_dir, "*"):
            clock, _, host = (job_dir / _LOCKS / name).read_text().partition(" ")
            if host and clock != _clock():
                return host
    return None


def _clock() -> str:
    """The same for processes that share a monotonic clock, as one machine's containers do."""
    known = b"".join(path.read_bytes() for path in _CLOCK_FILES if path.exists())
    return hashlib.sha256(known or socket.gethostname().encode()).hexdigest()


@contextmanager
def _gate(job_dir: Path) -> Iterator[None]:
    """Testing a claim takes its lock for a moment, so only one process may do that at a time."""
    with (job_dir / _LOCKS / "gate").open("ab") as gate:
        try:
            fcntl.flock(gate, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise ShoalError(
                f"The storage of {str(job_dir)!r} has no flock, which keeps two jobs apart: "
                f"{error.strerror}. Mount it with locks, or choose another --dir."
            ) from None
        yield


def _claims(job_dir: Path, kind: str) -> set[str]:
    held = set()
    for name in fnmatch.filter(os.listdir(job_dir / _LOCKS), f"{kind}-*"):
        with (job_dir / _LOCKS / name).open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held.add(name)
    return held
