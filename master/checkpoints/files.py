"""The checkpoints that one master's term finds, writes and prunes."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from shoal.checkpoint import folders, kept
from shoal.checkpoint.folders import Name
from shoal.checkpoint.manifest import DamagedError, read_manifest, write_manifest
from shoal.checkpoint.parts import Parts
from shoal.cluster.net.rpc import CallError
from shoal.errors import ShoalError
from shoal.files import link
from shoal.master.decisions import common_ledger
from shoal.master.shards import Shards
from shoal.process.logs import log
from shoal.proto.job_pb2 import Hooks, Job, Ledger, Manifest, Part


class CheckpointFiles:
    """The folder says which exist, so a job resumes without its store.

    Any that has a manifest is a true state of the job, whether or not the pointer reached it.
    """

    def __init__(self, job_dir: Path, keep: int) -> None:
        self._dir, self._keep = job_dir, keep
        self._attempt = 0
        self._damaged: set[Name] = set()

    def folder(self, name: Name | str) -> Path:
        return folders.folder(self._dir, name)

    def highest(self) -> tuple[int, int]:
        """The highest term and generation that have written here."""
        names = folders.attempts(self._dir)
        terms, generations = [name.term for name in names], [name.generation for name in names]
        return max(terms, default=0), max(generations, default=0)

    def newest(self) -> tuple[Name, Manifest] | None:
        """The newest that is not known to be damaged. None if the job has never had one."""
        names = folders.whole(self._dir)
        for name in names:
            if name not in self._damaged:
                try:
                    return name, read_manifest(self.folder(name))
                except DamagedError as error:
                    self.reject(str(name), str(error))
        if names:
            raise ShoalError(
                f"Every checkpoint in {str(self._dir)!r} is damaged, or the shards cannot see it. "
                "Put the folder on storage that all roles share, restore it, or start a new job "
                "with another --job and --dir."
            )
        return None

    def require(self) -> tuple[Name, Manifest]:
        if newest := self.newest():
            return newest
        raise ShoalError(f"The checkpoints in {str(self._dir)!r} have been deleted.")

    def reject(self, name: str, why: str) -> None:
        log.warning("%s; going back to an earlier checkpoint", why)
        self._damaged |= {other for other in folders.attempts(self._dir) if str(other) == name}

    def begin(self, job: Job, step: int) -> Name:
        self._attempt += 1
        name = Name(job.term, self._attempt, job.generation, step)
        self.folder(name).mkdir(parents=True)
        return name

    def take(
        self, job: Job, shards: Shards, like: Manifest, ledger: Ledger, on_saved: Callable[[], None]
    ) -> Name | None:
        """Save the shards at this ledger. None if a trainer given up for dead pushed in between."""
        if ledger.steps == job.step and (name := self._reuse(job, like, ledger)):
            return name
        started, name = time.monotonic(), self.begin(job, ledger.steps)
        try:
            replies = shards.save(self.folder(name))
            if common_ledger([ledger, *(reply.ledger for reply in replies)]) is None:
                self.discard(name)
                return None
            on_saved()
            held = time.monotonic() - started
            shards.flush(self.folder(name))
            self.complete(name, like, ledger, [reply.part for reply in replies])
        except (CallError, OSError):
            self.discard(name)
            raise
        log.info("saved step %d, which held training for %.3f s", ledger.steps, held)
        return name

    def copy(
        self, job: Job, source: Path, like: Manifest, ledger: Ledger, parts: Sequence[Part]
    ) -> Name:
        """Make a new checkpoint of another's parts."""
        name = self.begin(job, ledger.steps)
        try:
            for file in (Path(part.file).name for part in parts):
                link(source / file, self.folder(name) / file)
            self.complete(name, like, ledger, parts)
        except OSError:
            self.discard(name)
            raise
        return name

    def keep(self, committed: Name, hooks: Hooks) -> None:
        """Carry out what a hook has decided. It may have been done before, in whole or in part."""
        for name in hooks.keep:
            if kept.step_of(name) == committed.step:
                kept.keep(self._dir, self.folder(committed), name)
        dropped = {name: step for name in hooks.drop if (step := kept.step_of(name)) is not None}
        for name in dropped:
            folders.remove(self._dir, name)
        # Or their files would live on, in the checkpoints that they were made from.
        unwanted = set(dropped.values()) - set(kept.steps(self._dir).values())
        for older in folders.attempts(self._dir):
            if older < committed and older.step in unwanted:
                self.discard(older)

    def complete(self, name: Name, like: Manifest, ledger: Ledger, parts: Sequence[Part]) -> None:
        manifest = Manifest(ledger=ledger, parts=parts)
        manifest.MergeFrom(like)
        write_manifest(self.folder(name), manifest)

    def discard(self, name: Name) -> None:
        with suppress(OSError):
            folders.remove(self._dir, name)

    def prune(self, committed: Name) -> None:
        try:
            folders.prune(self._dir, committed, self._keep, self._damaged)
        except OSError as error:
            log.warning("cannot remove old checkpoints: %s", error)

    def _reuse(self, job: Job, like: Manifest, ledger: Ledger) -> Name | None:
        """The shards hold what the last checkpoint does, so at most the hooks' state is new."""
        folder = self.folder(job.checkpoint)
        try:
            last = read_manifest(folder)
            if last.ledger.hooks.serial == ledger.hooks.serial:
                return folders.parse(job.checkpoint)
            Parts(folder, last)
        except DamagedError:
            return None
        return self.copy(job, folder, like, ledger, last.parts)
