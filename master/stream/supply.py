"""Where a stream's intake and the job's training meet. Pure. Both hold the watcher's condition."""

from dataclasses import dataclass, field

from shoal.proto.job_pb2 import Segment, StreamReport
from shoal.proto.master_pb2 import Limits


@dataclass
class Supply:
    # Training sets these.
    limits: Limits | None = None  # of the last trainer to join
    needed: int = 0  # the number of the segment that it opens next, once that is known
    starved_since: float | None = None  # it has had nothing else to do
    # And the intake these.
    offered: Segment = field(default_factory=Segment)
    idle_at: int | None = None  # the last step of the log, once the idle time-out is over
    report: StreamReport = field(default_factory=StreamReport)  # as if nothing had been trained
    hold_up: str = ""
    failure: str = ""

    def after(self, segment: Segment) -> Segment | None:
        return self.offered if self.offered.number == segment.number + 1 else None

    def report_at(self, segment: Segment, step: int) -> StreamReport:
        report = StreamReport()
        report.CopyFrom(self.report)
        report.trained.CopyFrom(segment.after if step >= segment.last_step else segment.before)
        report.backlog = max(report.backlog, segment.after.files) - report.trained.files
        report.waits = self.starved_since is not None and not report.backlog
        return report
