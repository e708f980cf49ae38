"""The trainers that have joined one master's term, and what they ask of the job. Pure."""

from collections.abc import Mapping

from shoal.job.agenda import Agenda, goal
from shoal.proto import job_pb2
from shoal.proto import master_pb2 as pb

Members = Mapping[str, job_pb2.Member]


class Roster:
    def __init__(self, global_zero: str) -> None:
        self.joined: dict[str, pb.JoinRequest] = {}  # everyone whose spec is the job's
        # The last term's may be in the middle of a hook, and join only when that is over.
        self._inherited = global_zero
        self.agenda: Agenda | None = None
        self.max_bad_records = 0
        self.max_staleness: int | None = None

    def global_zero(self, members: Members, *, joined_only: bool = False) -> str:
        """The live trainer that joined first."""
        first = [self._inherited] if self._inherited in self.joined or not joined_only else []
        live = (t for t in (*first, *self.joined) if t in members and not members[t].leaving)
        return next(live, "")

    def demote(self, trainer: str) -> None:
        """Let another be global zero, if there is one."""
        self._inherited = ""
        if trainer in self.joined:
            self.joined[trainer] = self.joined.pop(trainer)

    def raise_limits(self, limits: pb.Limits, epoch_steps: int) -> None:
        """Where trainers disagree, the job goes as far as any of them asks."""
        wanted, old = goal(limits, epoch_steps), self.agenda or Agenda.of(limits, epoch_steps)
        self.agenda = Agenda(epoch_steps, max(old.goal, wanted), old.wanted)
        self.max_bad_records = max(self.max_bad_records, limits.max_bad_records)
        if limits.HasField("max_staleness"):
            self.max_staleness = limits.max_staleness

    def follow(self, global_zero: str) -> None:
        """The job has the hooks of the trainer that would run them."""
        if self.agenda and global_zero in self.joined and not self.agrees(global_zero):
            theirs = Agenda.of(self.joined[global_zero].limits, self.agenda.epoch_steps)
            self.agenda = Agenda(self.agenda.epoch_steps, self.agenda.goal, theirs.wanted)

    def agrees(self, trainer: str) -> bool:
        """Whether the trainer has the job's validation and hooks."""
        limits = self.joined[trainer].limits
        wanted = limits.agenda if limits.HasField("agenda") else None
        return self.agenda is not None and wanted == self.agenda.wanted

    def origin(self) -> str:
        """The ckpt_path that trainers ask for."""
        return next(filter(None, (request.limits.origin for request in self.joined.values())), "")
