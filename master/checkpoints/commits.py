"""Moves the job's pointer: to a new checkpoint, to the one that a user chose, and to its end."""

import time
from collections.abc import Callable
from typing import Any

from shoal.checkpoint import frozen
from shoal.checkpoint.folders import Name
from shoal.checkpoint.manifest import DamagedError, read_manifest
from shoal.checkpoint.outputs import write_outputs
from shoal.cluster.view import STOPPED
from shoal.cluster.watcher import Watcher
from shoal.errors import ShoalError
from shoal.files import location
from shoal.job.record import JobRecord
from shoal.master.background import Background
from shoal.master.checkpoints.files import CheckpointFiles
from shoal.master.checkpoints.origin import read_origin
from shoal.master.decisions import Barrier
from shoal.master.shards import Shards
from shoal.master.training import Training
from shoal.process.logs import log
from shoal.proto.job_pb2 import Job, Ledger


class Commits:
    """Files are read and written in the background. The record is written only on this thread."""

    def __init__(
        self,
        watcher: Watcher,
        record: JobRecord,
        files: CheckpointFiles,
        shards: Shards,
        training: Training,
        background: Background,
    ) -> None:
        self._changing, self._record, self._files = watcher.changing, record, files
        self._shards, self._training, self._in_background = shards, training, background.run

    def commit(self, reason: Barrier, ledger: Ledger | None, on_fixed: Callable[[], None]) -> bool:
        """Save the shards at their common ledger, and then do what the barrier was for.

        False if that must be tried again.
        """
        record, files, training = self._record, self._files, self._training
        with self._changing():
            like = training.manifest()
        name = ledger and self._in_background(
            files.take, record.job, self._shards, like, ledger, on_fixed
        )
        if not ledger:
            log.warning("a dead trainer's last batch is on only some shards, so none can be saved")
        elif not name:
            return False
        if reason in (Barrier.FINISH, Barrier.STOP):
            self.finish(name, (ledger and training.end_reason(ledger)) or STOPPED)
            return True
        changes = self._pointer(name, ledger) if name and ledger else {}
        if reason is Barrier.FAIL:
            changes["provisional"] = record.job.provisional or not record.job.step
        if reason is Barrier.RELEASE:
            step = changes.get("step", record.job.step)
            changes |= record.recovery("a shard left, or the job was resized", step)
            self._release_shards(**changes)
        else:
            record.write(**changes)
        if name and ledger:
            self._in_background(files.prune, name)
            if reason is Barrier.KEEP:
                self._in_background(files.keep, name, ledger.hooks)
                with self._changing():
                    training.note_kept()
        return True

    def finish(self, name: Name | None, why: str) -> None:
        """End the job at this checkpoint, or else at its newest."""
        name = name or self._in_background(self._files.require, self._record.job.checkpoint)[0]
        folder, record = self._files.folder(name), self._record
        self._in_background(self._files.abort_uploads)
        try:
            manifest = self._in_background(read_manifest, folder)
            at_end = self._pointer(name, manifest.ledger)
            try:
                self._in_background(
                    write_outputs, location(record.job.dir), self._files.dir, folder, manifest
                )
            except OSError:
                # The next try must use this checkpoint, not write one more to a full disk.
                record.write(**at_end)
                self._in_background(self._files.prune, name)
                raise
        except DamagedError as error:
            self.reject(str(name), str(error))
            return
        with self._changing():
            at_end["global_zero"] = self._training.roster.global_zero(at_end=True)
        more = self._training.in_script and why != STOPPED
        record.write(**at_end, state=Job.FINISHED, reason=why, awaits_script=more)
        self._files.prune(name)  # there is no job left to look after

    def reject(self, name: str, why: str) -> None:
        """Go back to the checkpoint before a damaged one."""
        self._files.reject(name, why)
        self._release_shards()

    def rewind(self) -> None:
        """Make the checkpoint at the trainers' ckpt_path the job's newest."""
        with self._changing():
            origin, like = self._training.wanted_origin(), self._training.manifest()
        if not origin:
            return
        try:
            source, theirs = self._in_background(read_origin, origin, like)
            self._in_background(frozen.adopt, location(self._record.job.dir), source, theirs, like)
        except ShoalError as error:
            if not self._training.roster.running:
                raise
            log.warning("the job goes on without the trainers that have a bad ckpt_path: %s", error)
            with self._changing():
                self._training.roster.dismiss_origin(origin, str(error))
            return
        self._release_shards()  # first, so that no successor goes on from what they hold
        like.origin = origin
        like.schedule.CopyFrom(theirs.schedule)
        self._in_background(self._files.copy, self._record.job, source, theirs, like, theirs.ledger)
        with self._changing():
            self._training.note_rewound(origin)
        log.info("resumes from step %d of %r", theirs.ledger.steps, origin)

    def _release_shards(self, **changes: Any) -> None:
        """End the generation. The next one starts from the newest checkpoint."""
        with self._changing():
            self._training.unload()
        self._record.write(**changes, state=Job.RECOVERING, shards=[])

    def _pointer(self, name: Name, ledger: Ledger) -> dict[str, Any]:
        with self._changing():
            report = self._training.report(time.monotonic())
            saved = self._training.stream_report(ledger.hooks, ledger.steps)
        measured = report if report and report.timing.batches else None
        changes = self._record.pointer(str(name), ledger, measured)
        changes["report"].ClearField("stream")
        changes["report"].MergeFrom(saved)
        return changes
