"""Whether a job is over for this trainer, and how it ended."""

from pathlib import Path

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import DamagedError, read_manifest
from shoal.checkpoint.parts import Parts
from shoal.data.index import check_unchanged, index_files
from shoal.data.plan import Plan
from shoal.errors import JobFailedError
from shoal.job.agenda import Agenda
from shoal.job.folder import MODEL_FILE
from shoal.job.run import Run
from shoal.job.spec import check_same
from shoal.process.waiting import wait_out
from shoal.proto import master_pb2
from shoal.proto.job_pb2 import Job
from shoal.trainer.client.handle import JobHandle


def final_checkpoint(job: Job) -> Path:
    return folders.folder(Path(job.dir), job.checkpoint)


class Ending:
    def __init__(self, handle: JobHandle, join: master_pb2.JoinRequest) -> None:
        self._handle, self._spec, self._limits = handle, join.spec, join.limits
        self.run = Run(handle.membership)
        self._satisfied: bool | None = None

    def reached(self) -> Job | None:
        """The job's last record, if there is nothing more for this trainer to do."""
        if (launcher := self._handle.launcher) and launcher.failure:
            raise JobFailedError(launcher.failure)
        return self.run.end_for_trainer(self._satisfies, launched=self._handle.launched)

    def _satisfies(self, job: Job) -> bool:
        if self._satisfied is None:
            timeout = self._handle.settings.storage_timeout
            self._satisfied = wait_out(lambda: self._has_done_all(job), timeout)
        return self._satisfied

    def _has_done_all(self, job: Job) -> bool:
        """Whether an earlier run has done all that this trainer asks for."""
        try:
            manifest = read_manifest(final_checkpoint(job))
            check_same(manifest.spec, self._spec)
            epoch_steps = Plan(manifest.spec, manifest.plan).epoch_steps
            check_unchanged(manifest.files, index_files(self._spec.data, Path(job.dir)))
            Parts(final_checkpoint(job), manifest)
        except DamagedError:
            return False  # a master goes back to an earlier one
        done = Agenda.of(self._limits, epoch_steps).done(
            manifest.ledger.hooks, manifest.ledger.steps
        )
        resumed = self._limits.origin in ("", job.dir, manifest.origin)
        return done and resumed and Path(job.dir, MODEL_FILE).exists()
