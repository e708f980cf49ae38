"""Keeps other jobs out of a job's folder: by locks on a disk, and by renewed objects in a bucket."""

import errno
import fcntl
import fnmatch
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path

from shoal.errors import FolderTakenError, ShoalError, as_storage_error
from shoal.files import Location, names_if_any
from shoal.job.folder import LOCKS
from shoal.process import forks
from shoal.process.exits import REFUSED
from shoal.process.logs import log
from shoal.process.machine import machine_id
from shoal.urls import Url

RENEW_SECONDS, STALE_SECONDS = 4.0, 12.0
NODES = "nodes"  # the owner of the claim that the launchers of a job's nodes share
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def claim_folder(job_dir: Location, kind: str, owner: str) -> AbstractContextManager[None]:
    """Keep out processes of this kind that have another owner. A claim ends with its process."""
    if isinstance(job_dir, Url):
        return _BucketClaim(job_dir, kind, owner)
    return _lock(job_dir, kind, owner)


class _BucketClaim(AbstractContextManager[None]):
    """Claims are numbered, and each is put only if it is absent. One that stops changing has ended."""

    def __init__(self, job_dir: Url, kind: str, owner: str) -> None:
        self._dir, self._prefix, self._owner = job_dir, f"{kind}-", owner
        self._ended = threading.Event()

    def __enter__(self) -> None:
        claims = self._read()
        if others := self._of_others(claims):
            log.info("waits up to %g s for the last job's claim on the folder", STALE_SECONDS)
        deadline = time.monotonic() + STALE_SECONDS
        while others and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 8)
            if not (now := self._of_others(self._read())).items() <= others.items():
                raise _taken(self._dir)
            others = now
        self._number = max(claims, default=0) + 1
        if not self._path(self._number).create(self._text(0)):
            raise _taken(self._dir)
        for number in claims:
            self._path(number).unlink(missing_ok=True)
        threading.Thread(target=self._renew, name="shoal-claim", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        with suppress(OSError):
            self._path(self._number).unlink(missing_ok=True)

    def _renew(self) -> None:
        for renewal in count(1):
            if self._ended.wait(RENEW_SECONDS):
                return
            with suppress(OSError):
                if max(self._of_others(self._read()), default=0) >= self._number:
                    log.error("another job has taken %r while this one was silent", str(self._dir))
                    os._exit(REFUSED)  # whatever it is doing would change that job's files
                self._path(self._number).write_bytes(self._text(renewal))

    def _read(self) -> dict[int, bytes]:
        claims = {}
        for name in fnmatch.filter(names_if_any(self._dir / LOCKS), f"{self._prefix}[0-9]*"):
            if (number := name.removeprefix(self._prefix)).isdecimal():
                with suppress(FileNotFoundError):
                    claims[int(number)] = self._path(int(number)).read_bytes()
        return claims

    def _of_others(self, claims: dict[int, bytes]) -> dict[int, bytes]:
        ours = f"{self._owner} ".encode()
        return {
            number: text for number, text in claims.items() if text and not text.startswith(ours)
        }

    def _path(self, number: int) -> Url:
        return self._dir / LOCKS / f"{self._prefix}{number}"

    def _text(self, renewal: int) -> bytes:
        return f"{self._owner} {renewal}".encode()


def _taken(job_dir: Location) -> ShoalError:
    return FolderTakenError(
        f"Another job is running in {str(job_dir)!r}. End it with `shoal stop`, or choose another "
        "--dir."
    )


@contextmanager
def _lock(job_dir: Path, kind: str, owner: str) -> Iterator[None]:
    mine = job_dir / LOCKS / f"{kind}-{owner}"
    with mine.open("a+b", buffering=0) as held, forks.in_children(held.close):
        with _gate(job_dir):
            if _claims(job_dir, kind) - {mine.name}:
                raise _taken(job_dir)
            fcntl.flock(held, fcntl.LOCK_SH)
            held.truncate(0)
            with suppress(OSError):  # a full disk must not keep a master from taking over
                held.write(f"{machine_id()} {socket.gethostname()}".encode())
        yield


def other_machine_using(job_dir: Path) -> str | None:
    """The name of a host other than this one whose launcher or master has a claim there."""
    with as_storage_error(f"the job's folder {str(job_dir)!r}"), _gate(job_dir):
        for name in _claims(job_dir, "*"):
            machine, _, host = (job_dir / LOCKS / name).read_text().partition(" ")
            if host and machine != machine_id():
                return host
    return None


def has_nodes(job_dir: Path) -> bool:
    """Whether the job runs on several nodes, or on one that serves the store."""
    with as_storage_error(f"the job's folder {str(job_dir)!r}"), _gate(job_dir):
        return f"launcher-{NODES}" in _claims(job_dir, "launcher")


@contextmanager
def _gate(job_dir: Path) -> Iterator[None]:
    """Testing a claim takes its lock for a moment, so only one process may do that at a time."""
    with (job_dir / LOCKS / "gate").open("ab") as gate:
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
    for name in fnmatch.filter(os.listdir(job_dir / LOCKS), f"{kind}-*"):
        with (job_dir / LOCKS / name).open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held.add(name)
    return held
