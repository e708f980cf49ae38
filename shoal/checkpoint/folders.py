"""The checkpoints in a job's folder: their names, their order, and which to keep."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint.manifest import MANIFEST

CHECKPOINTS = "checkpoints"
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


def parse(text: str) -> Name | None:
    match = _NAME.fullmatch(text)
    return Name(int(match[2]), int(match[3]), int(match[4]), int(match[1])) if match else None


def attempts(job_dir: Path) -> list[Name]:
    """Every checkpoint that was begun and is still there, newest first."""
    names = (parse(path.name) for path in (job_dir / CHECKPOINTS).glob("step-*"))
    return sorted(filter(None, names), reverse=True)


def whole(job_dir: Path) -> list[Name]:
    """The checkpoints that have a manifest, newest first."""
    return [name for name in attempts(job_dir) if (folder(job_dir, name) / MANIFEST).exists()]


def remove(job_dir: Path, name: Name | str) -> None:
    # The manifest goes first, so that what a crash leaves is not taken for a checkpoint.
    (folder(job_dir, name) / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder(job_dir, name), ignore_errors=True)


def prune(job_dir: Path, committed: Name, keep: int, damaged: set[Name]) -> None:
    """Of what is older than one's own commit, keep the newest few. The rest may be a successor's."""
    older = [name for name in attempts(job_dir) if name < committed]
    sound = set(whole(job_dir)) - damaged
    # Checkpoints of one step share their files, so only the newest of them counts.
    by_step = {name.step: name for name in [*reversed(older), committed] if name in sound}
    kept = sorted(set(by_step.values()) - {committed}, reverse=True)[: keep - 1]
    for name in older:
        if name not in kept:
            remove(job_dir, name)
