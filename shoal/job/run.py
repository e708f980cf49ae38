"""Whether the job is over. Every role, the launcher and the commands ask here.

The master raises the run's number in the job's record whenever it takes an ended job further: after
a new start of its processes, or for the script's next fit. So an end with the number that a process
found ended at its start is the last run's, and any other end is its own.
"""

import time
from collections.abc import Callable

from shoal.cluster.store.messages import encode
from shoal.cluster.view import ENDS, JOB_KEY, MASTER, SCRIPT_END_KEY, STOPPED, TRAINER, View
from shoal.cluster.watcher import Watcher
from shoal.job.agenda import IDLE, SHOULD_STOP
from shoal.process.exits import FAILED, FINISHED, LEFT
from shoal.process.logs import log
from shoal.proto.job_pb2 import Job, ScriptEnd

# A process that finds the job ended is either late or the first of a new run, and nothing in the
# store can say which. The role that it needs for a new run has this long to turn up.
GATHER_SECONDS = 5.0


def run_number(job: Job) -> int:
    """Of the run that is under way, or else of the next."""
    return job.run + (job.state in ENDS or not job.run)


def cut_short(job: Job) -> bool:
    """Whether an ended job has more to do within the limits that it had."""
    return job.state == Job.FAILED or job.reason == STOPPED


def open_ended(job: Job) -> bool:
    """Whether a stream has finished in a way that a new run goes on from."""
    finished = job.state == Job.FINISHED and job.report.HasField("stream")
    return finished and job.reason in (IDLE, SHOULD_STOP)


def outcome(job: Job) -> str:
    """How a job that has not failed has ended, in words."""
    return "was stopped" if job.reason == STOPPED else "finished"


class Run:
    """The run that a process belongs to."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    @property
    def ended(self) -> bool:
        """Whether the job has come to its end since this process looked, and no fit follows."""
        return self._watcher.view.over and not self.awaited

    @property
    def awaited(self) -> bool:
        """Whether the job was over before this process looked, and no run has begun since."""
        first = self._watcher.first_look
        return bool(first and first.view.over) and self.found_ended(self._watcher.view.job)

    @property
    def over(self) -> bool:
        """Whether a master or shard has nothing more to wait for."""
        view = self._watcher.view
        return self._lacks(view, TRAINER) if self.awaited else view.over

    @property
    def is_latecomer(self) -> bool:
        """Whether this process first looked while those of an earlier start were still there."""
        first = self._watcher.first_look
        return bool(first and first.view.older_than(JOB_KEY))

    def has_ended(self, number: int) -> bool:
        """Whether the fit of that run has."""
        job = self._watcher.view.job
        return job.state in ENDS and job.run >= number

    def found_ended(self, job: Job) -> bool:
        """Whether the fit of this record had ended before this process looked."""
        if not (first := self._watcher.first_look) or first.view.job.state not in ENDS:
            return False
        # By the id too, since a store that has lost its data counts anew.
        return (job.id, job.run) == (first.view.job.id, first.view.job.run)

    def end_script(self, job: Job, *, stopped: bool) -> None:
        """Let masters and shards go once the fit of this record has ended. Raises StoreError."""
        end = ScriptEnd(job=job.id, run=job.run, stopped=stopped)
        self._watcher.store.write(SCRIPT_END_KEY, encode(end))

    def end_for_trainer(
        self, view: View, satisfies: Callable[[Job], bool], *, launched: bool
    ) -> Job | None:
        """The job's last record, if a trainer has nothing more to wait for.

        `satisfies` says whether an earlier run has done all that this trainer asks for. A trainer
        that is `launched` knows that a master is coming.
        """
        if not self.found_ended(job := view.job):
            return job if job.state in ENDS else None
        if job.state == Job.FINISHED and satisfies(job):
            return job
        unfinished = cut_short(job) or open_ended(job)
        return job if unfinished and not launched and self._lacks(view, MASTER) else None

    def exit_status(self) -> int:
        """Of a master or shard that has stopped serving."""
        job = self._watcher.view.job
        if not self.over:
            log.info("leaves the job")
            return LEFT
        earlier = " before this process started" if self.awaited else ""
        again = ". To go on with it, start all its roles together" if earlier else ""
        if job.state == Job.FINISHED:
            log.info("the job %s at step %d%s%s", outcome(job), job.step, earlier, again)
            return FINISHED
        log.error("the job failed%s: %s", earlier, job.reason.partition("\n")[0])
        return FAILED

    def _lacks(self, view: View, role: str) -> bool:
        first = self._watcher.first_look
        waited = first is not None and time.monotonic() > first.time + GATHER_SECONDS
        return waited and not view.staying(role)
