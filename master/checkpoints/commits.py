"""Moves the job's pointer: to a new checkpoint, to the one that a user chose, and to its end."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.checkpoint.folders import Name
from shoal.checkpoint.manifest import DamagedError, read_manifest
from shoal.checkpoint.outputs import write_outputs
from shoal.cluster.view import STOPPED
from shoal.job.record import Record
from shoal.master.checkpoints.files import Checkpoints
from shoal.master.checkpoints.origin import read_origin
from shoal.master.decisions import Barrier
from shoal.master.shards import Shards
from shoal.master.training import Dispatcher
from shoal.proto import job_pb2
from shoal.proto.job_pb2 import Job

log = logging.getLogger("shoal")


class Cuts:
    def __init__(
        self, record: Record, checkpoints: Checkpoints, shards: Shards, dispatcher: Dispatcher
    ) -> None:
        assert dispatcher.manifest
        self._record, self._checkpoints, self._shards = record, checkpoints, shards
        self._dispatcher, self._manifest = dispatcher, dispatcher.manifest

    def cut(
        self, reason: Barrier, ledger: job_pb2.Ledger | None, on_saved: Callable[[], None]
    ) -> bool:
        """Save the shards at their common ledger, and then do what the barrier was for.

        False if that must be tried again.
        """
        dispatcher, name = self._dispatcher, None
        if ledger is None:
            log.warning("a dead trainer's last batch is on only some shards, so none can be saved")
        elif not (
            name := self._checkpoints.take(
                self._record.job, self._shards, self._manifest, ledger, on_saved
            )
        ):
            return False
        if reason in (Barrier.FINISH, Barrier.STOP):
            agenda, why = dispatcher.roster.agenda, STOPPED
            if agenda and ledger and agenda.done(ledger.hooks, ledger.steps):
                why = agenda.end(ledger.hooks, ledger.steps)
            self.finish(name or self._checkpoints.require()[0], why)
            return True
        changes = self._pointer(name, ledger) if name and ledger else {}
        if reason is Barrier.RELEASE:
            changes |= {"state": Job.RECOVERING, "shards": []}
            step = changes.get("step", self._record.job.step)
            changes |= self._record.recovery("a shard left, or the job was resized", step)
            dispatcher.install(dispatcher.generation, None)
        self._record.write(**changes)
        if name and ledger:
            self._checkpoints.prune(name)
            if reason is Barrier.KEEP:
                self._checkpoints.keep(name, ledger.hooks)
                dispatcher.note_kept()
        return True

    def finish(self, name: Name, why: str) -> None:
        folder = self._checkpoints.folder(name)
        try:
            manifest = read_manifest(folder)
            at_end = self._pointer(name, manifest.ledger)
            try:
                write_outputs(Path(self._record.job.dir), folder, manifest)
            except OSError:
                # The next try must use this checkpoint, not write one more to a full disk.
                self._record.write(**at_end)
                self._checkpoints.prune(name)
                raise
        except DamagedError as error:
            self._checkpoints.reject(str(name), str(error))
            self._record.write(state=Job.RECOVERING, shards=[])
            return
        global_zero = self._dispatcher.global_zero(joined_only=True)
        self._record.write(**at_end, state=Job.FINISHED, reason=why, global_zero=global_zero)
        self._checkpoints.prune(name)

    def rewind(self) -> None:
        """Make the checkpoint at the trainers' ckpt_path the job's newest."""
        if not (origin := self._dispatcher.roster.origin()):
            return
        source, theirs = read_origin(origin, self._manifest)
        # First, so that no successor goes on from what the shards hold.
        self._dispatcher.install(self._dispatcher.generation, None)
        self._record.write(state=Job.RECOVERING, shards=[])
        like = job_pb2.Manifest()
        like.CopyFrom(self._manifest)
        like.origin = origin
        self._checkpoints.copy(self._record.job, source, like, theirs.ledger, theirs.parts)
        self._manifest.origin = origin
        log.info("resumes from step %d of %r", theirs.ledger.steps, origin)

    def _pointer(self, name: Name, ledger: job_pb2.Ledger) -> dict[str, Any]:
        report = self._dispatcher.status().report
        return self._record.pointer(name, ledger, report if report.timing.batches else None)
