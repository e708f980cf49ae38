"""Finds the checkpoints that a user means by a path."""

import fnmatch
from typing import NamedTuple

from shoal.checkpoint import folders, kept
from shoal.checkpoint.manifest import MANIFEST, DamagedError
from shoal.errors import ShoalError, as_storage_error
from shoal.files import Location, names, names_if_any
from shoal.job.folder import STAGES
from shoal.process.logs import log


class Listed(NamedTuple):
    step: int
    path: Location
    kept: bool


def list_checkpoints(job_dir: Location) -> list[Listed]:
    """Those for recovery, newest first, and then the kept ones, highest step first."""
    with as_storage_error(f"the checkpoints in {str(job_dir)!r}"):
        if folders.is_new(job_dir):
            return []
        recent = [Listed(n.step, folders.folder(job_dir, n), False) for n in folders.whole(job_dir)]
    lasting = [Listed(s, folders.folder(job_dir, n), True) for n, s in kept.steps(job_dir).items()]
    return recent + sorted(lasting, reverse=True)


def stage_folders(job_dir: Location) -> list[Location]:
    """In order."""
    later = sorted(int(name) for name in names_if_any(job_dir / STAGES) if name.isdecimal())
    return [job_dir, *(job_dir / STAGES / str(number) for number in later)]


def warn_of_later_stages(path: Location) -> None:
    if (last := stage_folders(path)[-1]) != path:
        log.warning("this is only the job's first stage; its last is in %r", str(last))


def find_checkpoint(path: Location, step: int | None = None) -> Location | None:
    """`path` is a checkpoint, or a job's folder. None if that has no checkpoint yet."""
    if not path.exists():
        raise ShoalError(f"There is no {str(path)!r}. Check the path.")
    if path.is_file() or (path / MANIFEST).exists():
        if step is not None:
            raise ShoalError(
                f"step={step} chooses among the checkpoints of a job's folder, but {str(path)!r} is "
                "one checkpoint. Leave out the step, or name the job's folder."
            )
        return path
    if fnmatch.filter(names(path), "part-*.safetensors"):
        raise DamagedError(path / MANIFEST, "it is missing")
    listed = list_checkpoints(path)
    if not listed and path.name == folders.CHECKPOINTS:
        listed = list_checkpoints(path.parent)
    if step is None:
        return listed[0].path if listed else None
    for checkpoint in listed:
        if checkpoint.step == step:
            return checkpoint.path
    steps = ", ".join(map(str, sorted({checkpoint.step for checkpoint in listed}))) or "none"
    raise ShoalError(
        f"{str(path)!r} has no checkpoint of step {step}. The steps that it has kept: {steps}."
    )
