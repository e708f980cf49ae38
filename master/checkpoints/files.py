"""The checkpoints that one master's term finds, writes and prunes."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from shoal.checkpoint import folders, kept, pruning
from shoal.checkpoint.folders import Name
from shoal.checkpoint.manifest import DamagedError, Locator, homes_of, read_manifest, write_manifest
from shoal.checkpoint.parts import Parts
from shoal.cluster.net.rpc import CallError
from shoal.errors import ShoalError, StorageError
from shoal.files import Location, link, names_if_any
from shoal.master.decisions import common_ledger
from shoal.master.shards import Shards
from shoal.process.logs import log
from shoal.proto.job_pb2 import Hooks, Job, Ledger, Manifest, Part, RowFile
from shoal.urls import Url


class CheckpointFiles:
    """The folder says which exist, so a job resumes without its store.

    Any that has a manifest is a true state of the job, whether or not the pointer reached it.
    """

    def __init__(self, stage_dir: Location, keep: int) -> None:
        self.dir, self._keep = stage_dir, keep
        self._attempt = 0
        self.highest = 0, 0  # the term and generation of any attempt that `newest` has seen
        self._damaged: set[Name] = set()
        # A checkpoint's files of rows, so that training is never held for a read.
        self._known_rows: tuple[str, Sequence[RowFile]] = "", ()

    def folder(self, name: Name | str) -> Location:
        return folders.folder(self.dir, name)

    def newest(self, pointer: str, *, expected: bool = False) -> tuple[Name, Manifest] | None:
        """The newest that is not known to be damaged. None only if nothing says that there is one.

        Raises StorageError while it cannot be seen, or the one that the store's `pointer` names.
        """
        for name in (names := self._visible(folders.parse(pointer), expected)):
            if name not in self._damaged:
                try:
                    manifest = read_manifest(self.folder(name))
                    self._known_rows = str(name), manifest.rows
                    return name, manifest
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
                    pruning.remove(self.dir, name)

    def begin(self, job: Job, step: int) -> Name:
        self._attempt += 1
        name = Name(job.term, self._attempt, job.generation, step)
        self.folder(name).mkdir()  # not its parents, which would stand in for a mount that is away
        return name

    def take(
        self, job: Job, shards: Shards, like: Manifest, ledger: Ledger, on_fixed: Callable[[], None]
    ) -> Name | None:
        """Save the shards at this ledger, and call `on_fixed` once they may train on.

        None if a trainer that was given up for dead has pushed in between.
        """
        if ledger.steps == job.step and (name := self._reuse(job, like, ledger)):
            return name
        name, (known, rows) = self.begin(job, ledger.steps), self._known_rows
        try:
            snapshots = shards.snapshot(self.folder(name), rows if known == job.checkpoint else ())
            if common_ledger([ledger, *(reply.ledger for reply in snapshots)]) is None:
                self._abandon(name)
                return None
            on_fixed()
            replies = shards.write(self.folder(name))
            rows = [file for reply in replies for file in reply.rows]
            if not self._are_there([file for file in rows if file.home != str(name)]):
                self._known_rows = "", ()
                raise StorageError(
                    "An earlier checkpoint has lost a file. The next will need none."
                )
            self._inherit(name, rows)
            self.complete(name, like, ledger, [reply.part for reply in replies], rows)
        except (CallError, OSError):
            self._abandon(name)
            raise
        return name

    def copy(
        self, job: Job, source: Location, theirs: Manifest, like: Manifest, ledger: Ledger
    ) -> Name:
        """Make a new checkpoint of another's files."""
        name, locator = self.begin(job, ledger.steps), Locator(source, homes_of(theirs))
        try:
            for part in theirs.parts:
                link(path := locator.path(part.file), self.folder(name) / path.name)
            if source == self.folder(job.checkpoint):
                self._inherit(name, theirs.rows)
            else:  # pruning here would not know of it
                self._link_rows(name, theirs.rows, locator.path)
            self.complete(name, like, ledger, theirs.parts, theirs.rows)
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
        if not dropped:
            return
        wanted = {step for name, step in kept.steps(self.dir).items() if name not in dropped}
        # Or their files would live on, and a deposed master could keep them again.
        for older in folders.attempts(self.dir):
            if older < committed and older.step in set(dropped.values()) - wanted:
                pruning.retire(self.dir, older)
        for name in dropped:
            pruning.remove(self.dir, name)
        self.prune(committed)

    def complete(
        self,
        name: Name,
        like: Manifest,
        ledger: Ledger,
        parts: Sequence[Part] = (),
        rows: Sequence[RowFile] = (),
    ) -> None:
        manifest = Manifest(ledger=ledger, parts=parts, rows=rows)
        manifest.MergeFrom(like)
        write_manifest(self.folder(name), manifest)
        if ledger.steps:
            (self.dir / folders.TRAINED).write_bytes(b"")
        self._known_rows = str(name), manifest.rows

    def prune(self, committed: Name) -> None:
        try:
            pruning.prune(self.dir, committed, self._keep, self._damaged)
        except (OSError, DamagedError) as error:
            log.warning("cannot remove old checkpoints: %s", error)

    def abort_uploads(self) -> None:
        """Those that a death has left. Call it when no checkpoint is being written."""
        if isinstance(self.dir, Url):
            try:
                self.dir.abort_uploads()
            except OSError as error:
                log.info("cannot clean up unfinished uploads: %s", error)

    def _visible(self, last: Name | None, expected: bool) -> list[Name]:
        """The whole ones, newest first, provided that they are all there should be."""
        try:
            begun = [] if folders.is_new(self.dir) else folders.attempts(self.dir)
            names = [name for name in begun if folders.has_manifest(self.dir, name)]
            if not names and (expected or last or folders.TRAINED in names_if_any(self.dir)):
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
        """A successor may have gone on from a whole one, and in a bucket may need its files for long."""
        with suppress(OSError):
            if not (isinstance(self.dir, Url) or folders.has_manifest(self.dir, name)):
                pruning.remove(self.dir, name)

    def _are_there(self, rows: Sequence[RowFile]) -> bool:
        there = {home: set(names_if_any(self.folder(home))) for home in {f.home for f in rows}}
        return all(file.part.file in there[file.home] for file in rows)

    def _inherit(self, name: Name, rows: Sequence[RowFile]) -> None:
        """On a disk, links make each checkpoint whole by itself."""
        if not isinstance(self.dir, Url):
            homes = {file.part.file: file.home for file in rows}
            self._link_rows(name, rows, lambda file: self.folder(homes[file]) / file)

    def _link_rows(
        self, name: Name, rows: Sequence[RowFile], path_of: Callable[[str], Location]
    ) -> None:
        for file in {file.part.file for file in rows if file.home != str(name)}:
            link(path := path_of(file), self.folder(name) / path.name)
        for each in rows:
            each.home = str(name)

    def _reuse(self, job: Job, like: Manifest, ledger: Ledger) -> Name | None:
        """The shards hold what the last checkpoint does, so at most the hooks or the tuning are new."""
        folder = self.folder(job.checkpoint)
        try:
            last = read_manifest(folder)
            if not self._are_there(last.rows):
                return None
            if (last.ledger.hooks.serial, last.spec) == (ledger.hooks.serial, like.spec):
                return folders.parse(job.checkpoint)
            Parts(folder, last)
        except DamagedError:
            return None
        return self.copy(job, folder, last, like, ledger)
