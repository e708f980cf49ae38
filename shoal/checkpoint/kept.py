"""The checkpoints that a user has asked to keep. Pruning for recovery never touches them."""

import re
import secrets
import shutil
from pathlib import Path

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import MANIFEST, read_manifest
from shoal.files import link, sync

_NAME = re.compile(r"[^./\0][^/\0]*-([0-9]{8,})", re.DOTALL)


def step_of(name: str) -> int | None:
    """None unless this can be a kept checkpoint's name."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def steps(job_dir: Path) -> dict[str, int]:
    names = (path.parent.name for path in (job_dir / folders.CHECKPOINTS).glob(f"*/{MANIFEST}"))
    return {name: step for name in names if (step := step_of(name)) is not None}


def keep(job_dir: Path, source: Path, name: str) -> None:
    """Give a checkpoint's files a second home. What a crash leaves is in `source`, and is pruned."""
    target, draft = folders.folder(job_dir, name), source / f".{secrets.token_hex(4)}"
    if (target / MANIFEST).exists() and (target / MANIFEST).samefile(source / MANIFEST):
        return
    draft.mkdir()
    for file in (*(part.file for part in read_manifest(source).parts), MANIFEST):
        link(source / file, draft / file)
    sync(draft)
    replaced = draft.with_suffix(".old")
    if target.exists():
        target.rename(replaced)
    draft.rename(target)
    sync(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)
