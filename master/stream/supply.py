"""Where a stream's intake and the job's training meet. Pure. Both hold the watcher's condition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shoal.proto.job_pb2 import Segment, StreamReport
from shoal.proto.master_pb2 import Limits, Verdict


@dataclass
class Supply:
    # Training sets these.
    limits: Limits | None = None  # of the last trainer to join
    needed: int = 0  # the number of the segment that it opens next, once that is known
    starved_since: float | None = None  # it has had nothing else to do
    refusals: dict[tuple[str, int], str] = field(default_factory=dict)  # "" for a sound file
    vetter: tuple[str, float] = "", 0.0  # the trainer that has the draft, and until when
    # And the intake these.
    draft: Segment | None = None  # its files have yet to be vetted
    offered: Segment = field(default_factory=Segment)
    idle_at: int | None = None  # the last step of the log, once the idle time-out is over
    report: StreamReport = field(default_factory=StreamReport)  # as if nothing had been trained
    hold_up: str = ""
    failure: str = ""

    def after(self, segment: Segment) -> Segment | None:
        return self.offered if self.offered.number == segment.number + 1 else None

    def hand_out(
        self, trainer: str, now: float, patience: float, is_in: Callable[[str], bool]
    ) -> Segment | None:
        """The draft, unless another trainer is at work on it."""
        vetter, until = self.vetter
        if not self.draft or (vetter != trainer and is_in(vetter) and now < until):
            return None
        self.vetter = trainer, now + patience
        return self.draft

    def hear(self, verdicts: Sequence[Verdict]) -> None:
        refusals = {(each.path, each.version): each.refusal for each in verdicts}
        if self.draft and refusals.keys() == set(keys_of(self.draft)):
            self.refusals, self.draft, self.vetter = self.refusals | refusals, None, ("", 0.0)

    def report_at(self, segment: Segment, step: int) -> StreamReport:
        report = StreamReport()
        report.CopyFrom(self.report)
        report.trained.CopyFrom(segment.after if step >= segment.last_step else segment.before)
        report.backlog = max(report.backlog, segment.after.files) - report.trained.files
        report.waits = self.starved_since is not None and not report.backlog
        return report


def keys_of(segment: Segment) -> list[tuple[str, int]]:
    return list(zip((file.path for file in segment.files), segment.versions, strict=True))
