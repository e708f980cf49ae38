"""The job's record in the store, as one master's term reads and writes it."""

import time
from typing import Any

from shoal.cluster.membership import Membership
from shoal.cluster.store.messages import encode
from shoal.cluster.view import JOB_KEY, MASTER_KEY, View
from shoal.job.means import metrics_of
from shoal.job.run import run_number
from shoal.proto.job_pb2 import Job, Ledger, Recovery, Report

# A value in etcd is at most 1.5 MiB, and every process reads this one.
_MOST_RECOVERIES, _MOST_METRICS, _MOST_NAME_CHARACTERS = 10, 100, 200


class DeposedError(Exception):
    """The term is over."""


class JobRecord:
    """After a write fails, or its outcome is unknown, the master starts a new term by reading."""

    def __init__(self, membership: Membership, view: View) -> None:
        self._membership = membership
        self.job, self.run = view.job, run_number(view.job)
        self._election = view.revision(MASTER_KEY)
        self._revision = view.revision(JOB_KEY)

    def leading(self, view: View) -> bool:
        return view.revision(MASTER_KEY) == self._election

    def check_leading(self) -> None:
        if not self.leading(self._membership.view):
            raise DeposedError

    def write(self, **changes: Any) -> None:
        fields = {field.name: value for field, value in self.job.ListFields()}
        job = Job(**fields | changes)
        job.run = self.run
        job.awaits_script &= job.state == Job.FINISHED
        if job != self.job:
            expect = {MASTER_KEY: self._election, JOB_KEY: self._revision}
            revision = self._membership.store.write(JOB_KEY, encode(job), expect=expect)
            if revision is None:
                raise DeposedError
            self.job, self._revision = job, revision

    def pointer(self, name: str, ledger: Ledger, report: Report | None = None) -> dict[str, Any]:
        """The changes that make this the job's checkpoint. `report` is for a new one."""
        kept = Report()
        kept.CopyFrom(report or self.job.report)
        kept.ClearField("metrics")
        metrics = list(metrics_of(ledger).items())
        kept.metrics.update({n[:_MOST_NAME_CHARACTERS]: v for n, v in metrics[:_MOST_METRICS]})
        new = name != self.job.checkpoint
        return {
            "checkpoint": name,
            "epoch": ledger.epoch,
            "step": ledger.steps,
            "report": kept,
            "provisional": self.job.provisional and not new,
            "checkpoint_time": time.time() if new else self.job.checkpoint_time,
        }

    def recovery(self, cause: str, step: int) -> dict[str, Any]:
        """The changes that list one more."""
        listed = [*self.job.recoveries, Recovery(time=time.time(), cause=cause, step=step)]
        return {"recoveries": listed[-_MOST_RECOVERIES:]}
