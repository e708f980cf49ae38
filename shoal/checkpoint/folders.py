"""The checkpoints in a job's folder: their names, and their order."""

import re
from typing import NamedTuple

from shoal.checkpoint.manifest import MANIFEST
from shoal.files import Location, names, names_if_any
from shoal.job.folder import stage_folder
from shoal.proto.job_pb2 import Job

CHECKPOINTS = "checkpoints"
TRAINED = ".trained"  # beside that folder, and there once a checkpoint has some work in it
_NAME = re.compile(r"step-([0-9]+)\.t([0-9]+)\.a([0-9]+)\.g([0-9]+)")


class Name(NamedTuple):
    """Sorts by age. No two attempts share one, so a deposed master writes only into its own."""

    term: int
    attempt: int
    generation: int
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:08d}.t{self.term}.a{self.attempt}.g{self.generation}"


def folder(job_dir: Location, name: Name | str) -> Location:
    return job_dir / CHECKPOINTS / str(name)


def latest(job: Job) -> Location:
    """The one that the job's record points to."""
    return folder(stage_folder(job.dir, job.stage), job.checkpoint)


def parse(text: str) -> Name | None:
    match = _NAME.fullmatch(text)
    return Name(int(match[2]), int(match[3]), int(match[4]), int(match[1])) if match else None


def entries(job_dir: Location) -> list[str]:
    """Raises OSError if they cannot be seen, which is not the same as there being none."""
    return names(job_dir / CHECKPOINTS)


def has_manifest(job_dir: Location, name: Name | str) -> bool:
    if there := names_if_any(folder(job_dir, name)):
        return MANIFEST in there
    # It has just been pruned, unless all are away.
    return str(name) in entries(job_dir) and MANIFEST in names_if_any(folder(job_dir, name))


def attempts(job_dir: Location) -> list[Name]:
    """Every checkpoint that was begun and is still there, newest first."""
    return sorted(filter(None, map(parse, entries(job_dir))), reverse=True)


def whole(job_dir: Location) -> list[Name]:
    """The checkpoints that have a manifest, newest first."""
    return [name for name in attempts(job_dir) if has_manifest(job_dir, name)]


def is_new(job_dir: Location) -> bool:
    """Whether the folder shows no sign of a checkpoint."""
    return not {CHECKPOINTS, TRAINED} & set(names(job_dir))
