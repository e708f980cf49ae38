"""The checkpoints in a job's folder: their names, their order, and which to keep."""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint.manifest import MANIFEST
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


def folder(job_dir: Path, name: Name | str) -> Path:
    return job_dir / CHECKPOINTS / str(name)


def latest(job: Job) -> Path:
    """The one that the job's record points to."""
    return folder(stage_folder(job.dir, job.stage), job.checkpoint)


def parse(text: str) -> Name | None:
    match = _NAME.fullmatch(text)
    return Name(int(match[2]), int(match[3]), int(match[4]), int(match[1])) if match else None


def entries(job_dir: Path) -> list[str]:
    """Raises OSError if they cannot be seen, which is not the same as there being none."""
    return os.listdir(job_dir / CHECKPOINTS)


def has_manifest(job_dir: Path, name: Name | str) -> bool:
    try:
        return MANIFEST in os.listdir(folder(job_dir, name))
    except NotADirectoryError:
        return False
    except FileNotFoundError:
        if str(name) in entries(job_dir):
            raise
        return False  # it has just been pruned


def attempts(job_dir: Path) -> list[Name]:
    """Every checkpoint that was begun and is still there, newest first."""
    return sorted(filter(None, map(parse, entries(job_dir))), reverse=True)


def whole(job_dir: Path) -> list[Name]:
    """The checkpoints that have a manifest, newest first."""
    return [name for name in attempts(job_dir) if has_manifest(job_dir, name)]


def is_new(job_dir: Path) -> bool:
    """Whether the folder shows no sign of a checkpoint."""
    return not {CHECKPOINTS, TRAINED} & set(os.listdir(job_dir))


def remove(job_dir: Path, name: Name | str) -> None:
    # The manifest goes first, so that what a crash leaves is not taken for a checkpoint.
    (folder(job_dir, name) / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder(job_dir, name), ignore_errors=True)


def prune(job_dir: Path, committed: Name, keep: int, damaged: set[Name]) -> None:
    """Of what is older than one's own commit, keep the newest few. The rest may be a successor's."""
    older = [name for name in attempts(job_dir) if name < committed]
    sound = {committed} | {name for name in older if has_manifest(job_dir, name)} - damaged
    # Checkpoints of one step share their files, so only the newest of them counts.
    by_step = {name.step: name for name in [*reversed(older), committed] if name in sound}
    kept = sorted(set(by_step.values()) - {committed}, reverse=True)[: keep - 1]
    for name in older:
        if name not in kept:
            remove(job_dir, name)
