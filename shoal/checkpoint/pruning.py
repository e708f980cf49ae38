"""Removes checkpoints, but never a file that another one names.

Manifests go first, and files only after a look at the manifests that are left. A checkpoint is kept
by copying its manifest, so that has either happened before the look, or fails.
"""

import fnmatch
from collections.abc import Collection
from contextlib import suppress

from shoal.checkpoint import folders
from shoal.checkpoint.folders import Name
from shoal.checkpoint.manifest import MANIFEST, DamagedError, homes_of, read_manifest
from shoal.files import Location, names_if_any, remove_folder

File = tuple[str, str]  # a checkpoint's name, and a file in its folder


def remove(job_dir: Location, name: Name | str) -> None:
    """With all of its files, so no other checkpoint may name them."""
    retire(job_dir, name)
    remove_folder(folders.folder(job_dir, name))


def retire(job_dir: Location, name: Name | str) -> None:
    """It is then no checkpoint, and `sweep` takes its files."""
    (folders.folder(job_dir, name) / MANIFEST).unlink(missing_ok=True)


def prune(job_dir: Location, committed: Name, keep: int, damaged: Collection[Name]) -> None:
    """Of what is older than one's own commit, keep the newest few. The rest may be a successor's."""
    ours = read_manifest(folders.folder(job_dir, committed))
    older = [name for name in folders.attempts(job_dir) if name < committed]
    steps, shared = {committed.step}, {file.part.file for file in ours.rows} if keep > 1 else set()
    for name in older:
        # Checkpoints of one step share their files, so only the newest of them counts.
        rows = None if name in damaged or name.step in steps else _row_files(job_dir, name)
        # One damaged file of rows must not be the end of all.
        if rows is not None and (len(steps) < keep or not shared <= rows):
            steps.add(name.step)
            shared &= rows
        else:
            retire(job_dir, name)
    sweep(job_dir, committed, {(home, file) for file, home in homes_of(ours).items()})


def sweep(job_dir: Location, committed: Name, needed: set[File]) -> None:
    """A successor builds only on what the commit has `needed`, so its manifests need not be seen."""
    retired, listings = [], {}
    for entry in folders.entries(job_dir):
        listings[entry] = there = names_if_any(folders.folder(job_dir, entry))
        if MANIFEST not in there and (name := folders.parse(entry)) and name < committed:
            retired.append(entry)
    if not retired:
        return
    for entry, there in listings.items():
        # A kept one has all of its files beside it, or none.
        if MANIFEST in there and (folders.parse(entry) or not fnmatch.filter(there, "part-*")):
            needed |= _borrowed(folders.folder(job_dir, entry), there)
    for entry in retired:
        folder = folders.folder(job_dir, entry)
        if unneeded := [file for file in listings[entry] if (entry, file) not in needed]:
            retire(job_dir, entry)  # a deposed master may have just completed it
        if len(unneeded) == len(listings[entry]):
            remove_folder(folder)
        else:
            for file in unneeded:
                (folder / file).unlink(missing_ok=True)


def _borrowed(folder: Location, there: list[str]) -> set[File]:
    with suppress(DamagedError):
        homes = homes_of(read_manifest(folder))
        return {(home, file) for file, home in homes.items() if file not in there}
    return set()


def _row_files(job_dir: Location, name: Name) -> set[str] | None:
    """None unless it is a checkpoint."""
    with suppress(DamagedError):
        if folders.has_manifest(job_dir, name):
            return {file.part.file for file in read_manifest(folders.folder(job_dir, name)).rows}
    return None
