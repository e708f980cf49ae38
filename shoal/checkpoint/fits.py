"""How each of a script's fits ended, for a trainer that comes to it after the next has begun.

Such a fit is *closed*: its record has a file, and its last checkpoint a name that is never pruned.
"""

from collections.abc import Callable
from typing import TypeVar

from shoal.checkpoint import folders, kept
from shoal.cluster.store.messages import decode, encode
from shoal.errors import ShoalError
from shoal.files import Location, create, location, make_folder, names, names_if_any
from shoal.job.folder import stage_folder
from shoal.proto.job_pb2 import Job

T = TypeVar("T")

_FITS = "fits"


def is_closed(job_dir: Location, fit: int) -> bool:
    """Raises OSError if that cannot be seen."""
    return _FITS in names(job_dir) and _record(job_dir, fit).name in names_if_any(job_dir / _FITS)


def closed_record(job_dir: Location, fit: int) -> Job | None:
    if not is_closed(job_dir, fit):
        return None
    end = decode(_record(job_dir, fit).read_bytes(), Job)
    end.dir = str(job_dir)  # it may have moved
    return end


def close(end: Job) -> None:
    """Any number of trainers may do this at once. The first one's counts."""
    job_dir, closed = location(end.dir), Job()
    if is_closed(job_dir, end.fit):
        return
    closed.CopyFrom(end)
    closed.checkpoint = f"fit-{end.fit + 1}.{end.checkpoint}"
    try:
        kept.keep(stage_folder(job_dir, end.stage), folders.latest(end), closed.checkpoint)
        make_folder(job_dir / _FITS)
        create(_record(job_dir, end.fit), encode(closed))
    except (OSError, ShoalError):
        if not is_closed(job_dir, end.fit):
            raise


def final_checkpoint(end: Job) -> Location:
    """Once a fit is closed, the job may prune the one that its record points to."""
    closed = _record(location(end.dir), end.fit).exists()
    return folders.latest((closed and closed_record(location(end.dir), end.fit)) or end)


def read_final(end: Job, read: Callable[[Location], T]) -> T:
    """Call `read` with the final checkpoint, and again if another trainer has closed the fit."""
    checkpoint = final_checkpoint(end)
    try:
        return read(checkpoint)
    except (OSError, ShoalError):
        if checkpoint == final_checkpoint(end):
            raise
    return read(final_checkpoint(end))


def _record(job_dir: Location, fit: int) -> Location:
    return job_dir / _FITS / f"{fit + 1}.json"
