"""How each of a script's fits ended, for a trainer that comes to it after the next has begun.

Such a fit is *closed*: its last checkpoint and record have a folder of their own, which never changes.
"""

import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from shoal.checkpoint import folders
from shoal.checkpoint.kept import link_checkpoint
from shoal.cluster.store.messages import decode, encode
from shoal.errors import ShoalError
from shoal.files import replacing, sync
from shoal.proto.job_pb2 import Job

T = TypeVar("T")

_FITS, _RECORD = "fits", "job.json"


def is_closed(job_dir: Path, fit: int) -> bool:
    """Raises OSError if that cannot be seen."""
    return _FITS in os.listdir(job_dir) and _folder(job_dir, fit).name in os.listdir(
        job_dir / _FITS
    )


def closed_record(job_dir: Path, fit: int) -> Job | None:
    if not is_closed(job_dir, fit):
        return None
    end = decode((_folder(job_dir, fit) / _RECORD).read_bytes(), Job)
    end.dir = str(job_dir)  # it may have moved
    return end


def close(end: Job) -> None:
    """Any number of trainers may do this at once. The first one's counts."""
    job_dir = Path(end.dir)
    if is_closed(job_dir, end.fit):
        return
    target = _folder(job_dir, end.fit)
    target.parent.mkdir(exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(4)}")
    try:
        link_checkpoint(folders.latest(end), draft)
        with replacing(draft / _RECORD) as file:
            file.write(encode(end))
        draft.rename(target)
    except (OSError, ShoalError):
        shutil.rmtree(draft, ignore_errors=True)
        if not is_closed(job_dir, end.fit):
            raise
    sync(target.parent)
    sync(job_dir)


def final_checkpoint(end: Job) -> Path:
    """Once a fit is closed, the job may prune the one that its record points to."""
    closed = _folder(Path(end.dir), end.fit)
    return closed if closed.exists() else folders.latest(end)


def read_final(end: Job, read: Callable[[Path], T]) -> T:
    """Call `read` with the final checkpoint, and again if another trainer has closed the fit."""
    checkpoint = final_checkpoint(end)
    try:
        return read(checkpoint)
    except (OSError, ShoalError):
        if checkpoint == final_checkpoint(end):
            raise
    return read(final_checkpoint(end))


def _folder(job_dir: Path, fit: int) -> Path:
    return job_dir / _FITS / str(fit + 1)
