"""The job's record in the store, as one master's term reads and writes it."""

from typing import Any

from shoal.cluster.membership import Membership
from shoal.cluster.stored import encode
from shoal.cluster.view import JOB_KEY, MASTER_KEY, View
from shoal.proto.job_pb2 import Job


class DeposedError(Exception):
    """The term is over."""


class Record:
    """After a write fails, or its outcome is unknown, the master starts a new term by reading."""

    def __init__(self, membership: Membership, view: View) -> None:
        self._membership = membership
        self.job = view.job
        self._election = view.revision(MASTER_KEY)
        self._revision = view.revision(JOB_KEY)

    def leading(self, view: View) -> bool:
        return view.revision(MASTER_KEY) == self._election

    def write(self, **changes: Any) -> None:
        fields = {field.name: value for field, value in self.job.ListFields()}
        job = Job(**fields | changes)
        if job != self.job:
            expect = {MASTER_KEY: self._election, JOB_KEY: self._revision}
            revision = self._membership.store.write(JOB_KEY, encode(job), expect=expect)
            if revision is None:
                raise DeposedError
            self.job, self._revision = job, revision
