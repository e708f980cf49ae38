"""The checkpoints that a user has asked to keep. Pruning for recovery never touches them."""

import re

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import MANIFEST, Locator, homes_of, read_manifest
from shoal.errors import as_storage_error
from shoal.files import Location, alias
from shoal.urls import Url

_NAME = re.compile(r"[^./\0][^/\0]*-([0-9]{8,})", re.DOTALL)


def step_of(name: str) -> int | None:
    """None unless this can be a kept checkpoint's name."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def steps(job_dir: Location) -> dict[str, int]:
    with as_storage_error("the job's checkpoints"):
        named = ((name, step_of(name)) for name in folders.entries(job_dir))
        return {
            n: step for n, step in named if step is not None and folders.has_manifest(job_dir, n)
        }


def keep(job_dir: Location, source: Location, name: str) -> None:
    """Give a checkpoint a second name. It fails if that has been pruned."""
    homes = homes_of(read_manifest(source))
    files = list(map(Locator(source, homes).path, homes))
    if isinstance(source, Url):  # it has no links, and the manifest says where they are
        files = [file for file in files if file.parent.name != homes[file.name]]
    alias([*files, source / MANIFEST], folders.folder(job_dir, name))
