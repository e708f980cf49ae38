"""The checkpoints that a user has asked to keep. Pruning for recovery never touches them."""

import re
import secrets
import shutil
from pathlib import Path

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import MANIFEST, files_of, read_manifest
from shoal.errors import as_storage_error
from shoal.files import link, sync

_NAME = re.compile(r"[^./\0][^/\0]*-([0-9]{8,})", re.DOTALL)


def step_of(name: str) -> int | None:
    """None unless this can be a kept checkpoint's name."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def steps(job_dir: Path) -> dict[str, int]:
    with as_storage_error("the job's checkpoints"):
        named = ((name, step_of(name)) for name in folders.entries(job_dir))
        return {
            n: step for n, step in named if step is not None and folders.has_manifest(job_dir, n)
        }


def link_checkpoint(source: Path, target: Path) -> None:
    target.mkdir()
    for file in files_of(read_manifest(source)):
        link(source / file, target / file)
    sync(target)


def keep(job_dir: Path, source: Path, name: str) -> None:
    """Give a checkpoint's files a second home. What a crash leaves is in `source`, and is pruned."""
    target, draft = folders.folder(job_dir, name), source / f".{secrets.token_hex(4)}"
    if (target / MANIFEST).exists() and (target / MANIFEST).samefile(source / MANIFEST):
        return
    link_checkpoint(source, draft)
    replaced = draft.with_suffix(".old")
    if target.exists():
        target.rename(replaced)
    draft.rename(target)
    sync(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)
