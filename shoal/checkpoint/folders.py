"""The checkpoints in a job's folder: their names, their order, and which to keep."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint.manifest import MANIFEST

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
    return job_dir / "checkpoints" / str(name)


def attempts(job_dir: Path) -> list[Name]:
    """Every checkpoint that was begun and is still there, newest first."""
    matches = (_NAME.fullmatch(path.name) for path in (job_dir / "checkpoints").glob("step-*"))
    names = (Name(int(m[2]), int(m[3]), int(m[4]), int(m[1])) for m in matches if m)
    return sorted(names, reverse=True)


def whole(job_dir: Path) -> list[Name]:
    """The checkpoints that have a manifest, newest first."""
    return [name for name in attempts(job_dir) if (folder(job_dir, name) / MANIFEST).exists()]


def remove(job_dir: Path, name: Name) -> None:
    # The manifest goes first, so that what a crash leaves is not taken for a checkpoint.
    (folder(job_dir, name) / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder(job_dir, name), ignore_errors=True)


def prune(job_dir: Path, committed: Name, keep: int, damaged: set[Name]) -> None:
    """Of what is older than one's own commit, keep the newest few. The rest may be a successor's."""
    older = [name for name in attempts(job_dir) if name < committed]
    sound = set(whole(job_dir)) - damaged
    kept = [name for name in older if name in sound][: keep - 1]
    for name in older:
        if name not in kept:
            remove(job_dir, name)
