"""The checkpoints that one master's term finds, writes and prunes."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from shoal.checkpoint import folders, kept
from shoal.checkpoint.folders import Name
from shoal.checkpoint.manifest import DamagedError, read_manifest, write_manifest
from shoal.checkpoint.parts import Parts
from shoal.cluster.net.rpc import CallError
from shoal.errors import ShoalError, StorageError
from shoal.files import link
from shoal.master.decisions import common_ledger
from shoal.master.shards import Shards
from shoal.process.logs import log
from shoal.proto.job_pb2 import Hooks, Job, Ledger, Manifest, Part


class CheckpointFiles:
    """The folder says which exist, so a job resumes without its store.

    Any that has a manifest is a true state of the job, whether or not the pointer reached it.
    """

    def __init__(self, stage_dir: Path, keep: int) -> None:
        self.dir, self._keep = stage_dir, keep
        self._attempt = 0
        self.highest = 0, 0  # the term and generation of any attempt that `newest` has seen
        self._damaged: set[Name] = set()

    def folder(self, name: Name | str) -> Path:
        return folders.folder(self.dir, name)

    def newest(self, pointer: str, *, expected: bool = False) -> tuple[Name, Manifest] | None:
        """The newest that is not known to be damaged. None only if nothing says that there is one.

        Raises StorageError while it cannot be seen, or the one that the store's `pointer` names.
        """
        for name in (names := self._visible(folders.parse(pointer), expected)):
            if name not in self._damaged:
                try:
                    return name, read_manifest(self.folder(name))
                except DamagedError as error:
                    self.reject(str(name), str(error))
        if names:
            raise ShoalError(
                f"Every checkpoint in {str(self.dir)!r} is damaged. Restore one, or start a new "
                "job with another --job and --dir."
            )
        return None

    def require(self, pointer: str) -> tuple[Name, Manifest]:
        newest = self.newest(pointer, expected=True)
        assert newest
        return newest

    def reject(self, name: str, why: str) -> None:
        log.warning("%s; going back to an earlier checkpoint", why)
        self._damaged.update(filter(None, [folders.parse(name)]))

    def start_afresh(self, last: Name | None) -> None:
        """Make room for a first checkpoint. Those after `last` would be a successor's."""
        (self.dir / folders.CHECKPOINTS).mkdir(exist_ok=True)
        if last:
            (self.dir / folders.TRAINED).unlink(missing_ok=True)
            for name in reversed(folders.attempts(self.dir)):
                if name <= last:
                    folders.remove(self.dir, name)

    def begin(self, job: Job, step: int) -> Name:
        self._attempt += 1
        name = Name(job.term, self._attempt, job.generation, step)
        self.folder(name).mkdir()  # not its parents, which would stand in for a mount that is away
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
                self._abandon(name)
                return None
            on_saved()
            held = time.monotonic() - started
            shards.flush(self.folder(name))
            self.complete(name, like, ledger, [reply.part for reply in replies])
        except (CallError, OSError):
            self._abandon(name)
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
            self._abandon(name)
            raise
        return name

    def keep(self, committed: Name, hooks: Hooks) -> None:
        """Carry out what a hook has decided. It may have been done before, in whole or in part."""
        for name in hooks.keep:
            if kept.step_of(name) == committed.step:
                kept.keep(self.dir, self.folder(committed), name)
        dropped = {name: step for name in hooks.drop if (step := kept.step_of(name)) is not None}
        for name in dropped:
            folders.remove(self.dir, name)
        # Or their files would live on, in the checkpoints that they were made from.
        unwanted = set(dropped.values()) - set(kept.steps(self.dir).values())
        for older in folders.attempts(self.dir):
            if older < committed and older.step in unwanted:
                folders.remove(self.dir, older)

    def complete(self, name: Name, like: Manifest, ledger: Ledger, parts: Sequence[Part]) -> None:
        manifest = Manifest(ledger=ledger, parts=parts)
        manifest.MergeFrom(like)
        write_manifest(self.folder(name), manifest)
        if ledger.steps:
            (self.dir / folders.TRAINED).touch()

    def prune(self, committed: Name) -> None:
        try:
            folders.prune(self.dir, committed, self._keep, self._damaged)
        except OSError as error:
            log.warning("cannot remove old checkpoints: %s", error)

    def _visible(self, last: Name | None, expected: bool) -> list[Name]:
        """The whole ones, newest first, provided that they are all there should be."""
        try:
            begun = [] if folders.is_new(self.dir) else folders.attempts(self.dir)
            names = [name for name in begun if folders.has_manifest(self.dir, name)]
            if not names and (expected or last or folders.TRAINED in os.listdir(self.dir)):
                raise FileNotFoundError("there is none, though the job has had some")
            if last and last not in begun and last > names[0]:
                raise FileNotFoundError(
                    f"{last} is not there. To go back to an earlier one, end the job's processes "
                    "and run `shoal clean`"
                )
        except OSError as error:
            raise StorageError(
                f"Cannot see the checkpoints in {str(self.dir)!r}: {error}. If they are gone for "
                "good, start afresh with another --job and --dir."
            ) from None
        terms, generations = [name.term for name in begun], [name.generation for name in begun]
        self.highest = max(terms, default=0), max(generations, default=0)
        return names

    def _abandon(self, name: Name) -> None:
        """A whole one stays, since a successor may have gone on from it."""
        with suppress(OSError):
            if not folders.has_manifest(self.dir, name):
                folders.remove(self.dir, name)

    def _reuse(self, job: Job, like: Manifest, ledger: Ledger) -> Name | None:
        """The shards hold what the last checkpoint does, so at most the hooks or the tuning are new."""
        folder = self.folder(job.checkpoint)
        try:
            last = read_manifest(folder)
            if (last.ledger.hooks.serial, last.spec) == (ledger.hooks.serial, like.spec):
                return folders.parse(job.checkpoint)
            Parts(folder, last)
        except DamagedError:
            return None
        return self.copy(job, folder, like, ledger, last.parts)
