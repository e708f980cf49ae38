"""Which of the script's fits a master's term is about, and who asks for another. Pure."""

from dataclasses import dataclass
from typing import NamedTuple

from shoal.errors import JobMismatchError
from shoal.job.spec import NEW_JOB
from shoal.proto.master_pb2 import JoinRequest


class Fit(NamedTuple):
    number: int = 0
    stage: int = 0


@dataclass
class FitGate:
    fit: Fit
    closed: bool = False  # so the term only waits for a later one
    least_run: int = 0  # a request from an earlier run is late, and must not open the job again
    opened: bool = True  # the job's record has it under way
    successor: Fit | None = None  # once there is one, the term is over

    def lets_in(self, request: JoinRequest) -> bool:
        """A trainer that is turned away asks again. Raises JobMismatchError."""
        asked, ours = Fit(request.fit, request.stage), self.fit
        if asked.number < ours.number or request.run < self.least_run:
            return False
        if asked == ours:
            return not self.closed
        if asked.number == ours.number and self.opened and not self.closed:
            raise JobMismatchError(
                f"The script's fit {ours.number + 1} is of stage {ours.stage + 1} in the job, and "
                f"of stage {asked.stage + 1} here. Run the script that the job has, or {NEW_JOB}."
            )
        self.successor = asked
        return False
