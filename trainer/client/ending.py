"""Whether a job is over for this trainer, and how it ended."""

from pathlib import Path

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import DamagedError, read_manifest
from shoal.checkpoint.parts import Parts
from shoal.cluster.view import ENDS, MASTER, STOPPED
from shoal.cluster.watcher import Watcher
from shoal.data.index import check_unchanged, index_files
from shoal.data.plan import Plan
from shoal.job.agenda import Agenda
from shoal.job.folder import MODEL_FILE
from shoal.job.spec import check_same
from shoal.proto import job_pb2, master_pb2
from shoal.proto.job_pb2 import Job


def final_checkpoint(job: Job) -> Path:
    return folders.folder(Path(job.dir), job.checkpoint)


class Ending:
    """A trainer that finds its job ended may be a late one, or the start of a new run.

    It is late if the job has gone as far as its limits, or was ended by should_stop. If the job
    failed or was stopped, it is late unless a master has been started too, which a launcher always
    does.
    """

    def __init__(
        self, watcher: Watcher, spec: job_pb2.Spec, limits: master_pb2.Limits, launched: bool
    ) -> None:
        self._watcher, self._spec, self._limits = watcher, spec, limits
        self._launched = launched
        self._satisfied: bool | None = None

    def reached(self) -> Job | None:
        """The job's last record, if there is nothing more for this trainer to do."""
        watcher = self._watcher
        with watcher.changed:
            view, found_ended = watcher.view, watcher.found_ended
        job = view.job
        if not found_ended:
            return job if job.state in ENDS else None
        if job.state == Job.FINISHED:
            if self._satisfied is None:
                self._satisfied = self._is_satisfied(job)
            if self._satisfied or job.reason != STOPPED:
                return job if self._satisfied else None
        late = watcher.lingered and not view.staying(MASTER) and not self._launched
        return job if late else None

    def _is_satisfied(self, job: Job) -> bool:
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
