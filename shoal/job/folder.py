"""The job's folder: making it, and keeping other jobs out of it."""

import fcntl
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.errors import ShoalError

MODEL_FILE = "model.safetensors"


def new_folder() -> Path:
    return Path("shoal-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").resolve()


def prepare_folder(job_dir: Path) -> None:
    try:
        (job_dir / ".locks").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=job_dir, buffering=0) as probe:
            probe.write(b"?")
    except OSError as error:
        raise ShoalError(
            f"Cannot write to the job's folder {str(job_dir)!r}: {error.strerror}. "
            "Choose another with --dir or Trainer(dir=...)."
        ) from None


@contextmanager
def claim_folder(job_dir: Path, kind: str, owner: str) -> Iterator[None]:
    """Keep out processes of this kind that have another owner. A claim ends with its process."""
    locks = job_dir / ".locks"
    mine = locks / f"{kind}-{owner}"
    with mine.open("a+b") as held:
        with (locks / "gate").open("ab") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            for other in set(locks.glob(f"{kind}-*")) - {mine}:
                with other.open("ab") as theirs:
                    try:
                        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        raise ShoalError(
                            f"Another job is running in {str(job_dir)!r}. End it with "
                            "`shoal stop`, or choose another --dir."
                        ) from None
            fcntl.flock(held, fcntl.LOCK_SH)
        yield
