"""Whether a fit is over for this trainer, and how it ended.

It may have ended long ago, for a trainer that starts late or a script that is run again. The job's
record, or else the record of a closed fit, then stands in for training.
"""

from collections.abc import Callable
from typing import TypeVar

from shoal.checkpoint import fits
from shoal.checkpoint.manifest import DamagedError, read_manifest
from shoal.checkpoint.weights import Weights
from shoal.cluster.view import ENDS, STOPPED, View
from shoal.data.index import check_unchanged, index_files
from shoal.data.plan import Plan
from shoal.errors import JobFailedError, JobMismatchError, ShoalError
from shoal.files import Location, location
from shoal.job.agenda import Agenda
from shoal.job.folder import MODEL_FILE, stage_folder
from shoal.job.run import Run, open_ended, run_number
from shoal.job.spec import NEW_JOB, changes, check_same, listed
from shoal.process.logs import log
from shoal.process.waiting import wait_out
from shoal.proto import master_pb2
from shoal.proto.job_pb2 import Job, Manifest
from shoal.trainer.client.handle import JobHandle

T = TypeVar("T")

_TOTALS = "max_epochs and max_steps are totals, which count what earlier fits have done"


def exit_stopped() -> SystemExit:
    """A later fit would start from weights that are not final."""
    log.info("the job was stopped, so the script ends here; start it again to go on")
    return SystemExit(0)


class Ending:
    def __init__(self, handle: JobHandle, join: master_pb2.JoinRequest, last: Job | None) -> None:
        """`last` is the end of the script's fit before. The numbers in `join` are kept current."""
        self._handle, self._join, self._last = handle, join, last
        self.run = Run(handle.membership)
        self.replayed = False  # the end that was reached is older than this call
        self._satisfied: bool | None = None
        self._searched_at: object = None

    def reached(self) -> Job | None:
        """The fit's last record, if there is nothing more for this trainer to do."""
        if (launcher := self._handle.launcher) and launcher.failure:
            raise JobFailedError(launcher.failure)
        if self._last:
            if self._on_disk(self._leave_last):
                self.replayed = True
                return self._last
            self._last = None
        view = self._handle.membership.view
        job, join = view.job, self._join
        join.run = run_number(job)
        # A fit is closed only after the record has shown its end.
        if (
            job.dir
            and (place := (job.id, job.fit, job.run, job.state in ENDS)) != self._searched_at
        ):
            if end := self._on_disk(lambda: self._find_closed(location(job.dir), job.fit)):
                self.replayed = True
                return end
            self._searched_at = place
        if (job.fit, job.stage) != (join.fit, join.stage):
            return self._failure_elsewhere(view)
        self.replayed = self.run.found_ended(job)
        return self.run.end_for_trainer(view, self._satisfies, launched=self._handle.launched)

    def _on_disk(self, action: Callable[[], T]) -> T:
        return wait_out(action, self._handle.settings.storage_timeout)

    def _leave_last(self) -> bool:
        """Close the fit before, unless it has done all that this one asks for."""
        assert self._last
        if self._last.stage == self._join.stage and self._is_complete(self._last, rejoined=False):
            log.warning("this fit has nothing to train: %s", _TOTALS)
            return True
        fits.close(self._last)
        return False

    def _find_closed(self, job_dir: Location, jobs_fit: int) -> Job | None:
        """Move on through this stage's closed fits, up to one that has done enough."""
        join = self._join
        # Looked at first: by the time that it exists, all of this stage's fits are closed.
        left = stage_folder(job_dir, join.stage + 1).exists()
        while (end := fits.closed_record(job_dir, join.fit)) and end.stage == join.stage:
            manifest = read_manifest(fits.final_checkpoint(end))
            if self._has_done_all(
                end, manifest, breaks=True, rejoined=left or not self._is_new_run()
            ):
                if left and open_ended(end) and self._is_new_run():
                    log.warning("a later stage has begun, so this stream trains no new files")
                if differences := changes(manifest.spec, join.spec):
                    log.warning(
                        "this fit has finished, and is not run again: %s", listed(differences)
                    )
                return end
            join.fit += 1
        if end or left:
            raise JobMismatchError(
                f"Stage {join.stage + 1} cannot train further, since the job in {str(job_dir)!r} "
                f"has gone on to another. Keep the limits that it had, or {NEW_JOB}."
            )
        if jobs_fit > join.fit:
            raise ShoalError(
                f"The job has gone on from fit {join.fit + 1}, whose record is missing from "
                f"{str(job_dir / 'fits')!r}. Restore it, or {NEW_JOB}."
            )
        return None

    def _failure_elsewhere(self, view: View) -> Job | None:
        """While the job has yet to come to this fit."""
        job = view.job
        if job.state == Job.FAILED:
            return self.run.end_for_trainer(view, lambda _: False, launched=self._handle.launched)
        if view.over and not self.run.awaited:
            if job.reason == STOPPED or (view.script_end and view.script_end.stopped):
                raise exit_stopped()
            raise ShoalError(
                f"The job is over, since another trainer's script ended after fit {job.fit + 1}. "
                "Every trainer must make the same calls of fit() and batches(). To train more, "
                "start all of the job's roles again."
            )
        return None

    def _satisfies(self, job: Job) -> bool:
        if self._satisfied is None:
            self._satisfied = self._on_disk(
                lambda: self._is_complete(job, rejoined=self.run.is_latecomer)
            )
        return self._satisfied

    def _is_complete(self, end: Job, *, rejoined: bool) -> bool:
        """Of a fit that the job could still take further."""
        try:
            manifest = read_manifest(checkpoint := fits.final_checkpoint(end))
            done = self._has_done_all(end, manifest, breaks=False, rejoined=rejoined)
            if done:
                Weights(checkpoint, manifest)  # which checks its files
        except DamagedError:
            return False  # a master goes back to an earlier one
        if done and (differences := changes(manifest.spec, self._join.spec)):
            raise JobMismatchError(
                f"The job has ended by {end.reason}, so this would have no effect: "
                f"{listed(differences)}. {_TOTALS}. Raise one, or {NEW_JOB}."
            )
        return done and (stage_folder(end.dir, end.stage) / MODEL_FILE).exists()

    def _is_new_run(self) -> bool:
        first = self._handle.membership.first_look
        return bool(first and first.view.over) and not self.run.is_latecomer

    def _has_done_all(self, end: Job, manifest: Manifest, *, breaks: bool, rejoined: bool) -> bool:
        """With `breaks`, a fit that its script has left early has done all that it set out to.

        A stream that has run dry has done so only for a trainer that has `rejoined` its run.
        """
        spec, limits, ledger = self._join.spec, self._join.limits, manifest.ledger
        check_same(manifest.spec, spec)
        check_unchanged(manifest.files, index_files(spec, location(end.dir), like=manifest.files))
        epoch_steps = 0 if manifest.stream else Plan(manifest.spec, manifest.plan).epoch_steps
        agenda = Agenda.of(limits, epoch_steps)
        left = breaks and end.reason == STOPPED and agenda.goal[0] <= end.goal.step
        left |= rejoined and open_ended(end)
        resumed = limits.origin in ("", str(stage_folder(end.dir, end.stage)), manifest.origin)
        return resumed and (left or agenda.done(ledger.hooks, ledger.steps))
