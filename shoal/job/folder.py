"""The job's folder: where things are in it, and making sure that a job can use it."""

import os
import secrets
import tempfile
import time
from pathlib import Path

from shoal.errors import PASSING_ERRNOS, ShoalError, StorageError
from shoal.files import Location, local_side, location, make_folder
from shoal.urls import Url

MODEL_FILE = "model.safetensors"
RUNS = "shoal-runs"  # has the folders of jobs that were given none
STAGES = "stages"
LOCKS = ".locks"
_ANOTHER = "Choose another with --dir or Trainer(dir=...)."


def new_folder() -> Path:
    return Path(RUNS, f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").resolve()


def stage_folder(job_dir: Location | str, stage: int) -> Location:
    """Where a stage has its checkpoints, model and logs."""
    return location(job_dir) / STAGES / str(stage + 1) if stage else location(job_dir)


def prepare_folder(job_dir: Location) -> None:
    """Raises StorageError if it may be of use later."""
    try:
        if isinstance(job_dir, Url):
            _try_bucket(job_dir)
        else:
            (job_dir / LOCKS).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=job_dir, buffering=0) as probe:
                probe.write(b"?")
    except OSError as error:
        remedy = "Check the bucket and your credentials." if isinstance(job_dir, Url) else _ANOTHER
        raise (StorageError if error.errno in PASSING_ERRNOS else ShoalError)(
            f"Cannot write to the job's folder {str(job_dir)!r}: {error.strerror}. {remedy}"
        ) from None


def prepare_local_side(job_dir: Location) -> Path:
    folder = local_side(job_dir)
    if isinstance(job_dir, Url):
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise ShoalError(f"{str(folder)!r} is another user's. Set TMPDIR to a folder of yours.")
    prepare_folder(folder)
    return folder


def _try_bucket(job_dir: Url) -> None:
    probe = job_dir / LOCKS / f"probe-{secrets.token_hex(4)}"
    if atomic := probe.creates_atomically:
        make_folder(job_dir / LOCKS)
        atomic = probe.create(b"first") and not probe.create(b"second")
        probe.unlink(missing_ok=True)
    if not atomic:
        raise ShoalError(
            f"The storage of {str(job_dir)!r} cannot put an object only if it is absent, which keeps "
            f"two jobs apart. {_ANOTHER}"
        )
