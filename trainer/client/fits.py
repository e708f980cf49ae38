"""Numbers a script's calls of `fit` and `batches`, alike in every trainer."""

from dataclasses import dataclass

from shoal.files import Location
from shoal.job.run import open_ended
from shoal.job.spec import same_stage
from shoal.proto.job_pb2 import Job, Spec
from shoal.proto.master_pb2 import JoinRequest
from shoal.trainer.client.ending import exit_stopped


@dataclass(frozen=True)
class _Asked:
    spec: Spec
    folder: Location | None  # as the script has named it

    def goes_on(self, earlier: "_Asked") -> bool:
        return self.folder == earlier.folder and same_stage(earlier.spec, self.spec)


class Fits:
    def __init__(self) -> None:
        self.last: Job | None = None  # the end of the last fit that counts
        self._counted: _Asked | None = None
        self._before: tuple[Job | None, _Asked | None] = None, None  # what those two last were
        self._stopped: _Asked | None = None

    def number(self, join: JoinRequest, folder: Location | None, *, afresh: bool = False) -> None:
        """With `afresh` it begins a stage, whatever its spec."""
        asked = _Asked(join.spec, folder)
        if self._stopped and (join.in_script or not asked.goes_on(self._stopped)):
            raise exit_stopped()
        # Each call of a plain script is a run of its own, so a loop of them need not pile up fits.
        repeats = self._counted and asked.goes_on(self._counted) and not (afresh or join.in_script)
        if repeats and self.last and open_ended(self.last):
            self.last, self._counted = self._before
        if self.last and self._counted:
            join.fit = self.last.fit + 1
            join.stage = self.last.stage + (afresh or not asked.goes_on(self._counted))

    def count(self, join: JoinRequest, folder: Location | None, end: Job, *, stopped: bool) -> None:
        """A fit that was `stopped` from outside has yet to be finished, so it keeps its number."""
        if stopped:
            self._stopped = _Asked(join.spec, folder)
        else:
            self._before = self.last, self._counted
            self.last, self._counted, self._stopped = end, _Asked(join.spec, folder), None
