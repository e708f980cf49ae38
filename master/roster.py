"""The trainers that have joined one master's term, and the spec that they share. Pure."""

from collections.abc import Callable, Collection, Iterator, Mapping

from shoal.cluster.view import TRAINER
from shoal.errors import DismissedError, JobMismatchError
from shoal.job.spec import check_same, check_tuned_alike
from shoal.master.fit_gate import FitGate
from shoal.proto.job_pb2 import Member, Spec
from shoal.proto.master_pb2 import JoinRequest, Limits

Members = Mapping[str, Member]


class Roster:
    """It comes before the job has a plan: a new job has the spec of the first trainer to join."""

    def __init__(
        self,
        gate: FitGate,
        stage_dir: str,
        spec: Spec | None,
        global_zero: str,
        members: Callable[[], Members],
    ) -> None:
        """`members` gives the processes that hold a lease now."""
        self.gate, self.spec, self._dir, self._members = gate, spec, stage_dir, members
        self._joined: dict[str, JoinRequest] = {}
        # The last term's may be in the middle of a hook, and join only when that is over.
        self._first_choice = global_zero
        self._promised = False  # its script knows, and may be setting up for the hooks
        self._initializer = "", ""  # a trainer, and the folder that it is to fill
        self._dismissed: dict[str, str] = {}
        self.running = False  # some trainer has had work, which no newcomer's trouble may end
        self._master, self._survivors = "", set[str]()

    def take_over(self, running: bool, survivors: Collection[str], master: str) -> None:
        """Of a job that has not ended. `survivors` are the processes that were there last term."""
        self.running, self._master, self._survivors = running, master, set(survivors)

    def continues(self, trainer: str) -> bool:
        """Whether it or this master was in the job last term. If neither was, all started anew."""
        return not self._survivors.isdisjoint((self._master, trainer))

    def note_work(self) -> None:
        self.running = True

    def admit(self, request: JoinRequest) -> None:
        """Raises JobMismatchError."""
        if why := self._dismissed.get(request.trainer):
            raise DismissedError(why)
        if request.limits.origin == self._dir:  # it goes on from there anyway
            request.limits.origin = ""
        spec, files = self.spec or request.spec, request.spec.data.files
        # The data's folder may have changed since the job's first trainer listed it.
        if self.running and _nested(set(spec.data.files), set(files)):
            files[:] = spec.data.files
        check_same(spec, request.spec)
        if self.is_alone(request.trainer):
            spec = request.spec
        check_tuned_alike(spec, request.spec)
        jobs, ours = self.origin(), request.limits.origin
        if jobs and ours and jobs != ours:
            raise (DismissedError if self.running else JobMismatchError)(
                f"The job's trainers have ckpt_path={jobs!r}, and this one has {ours!r}. Give them "
                "all the same."
            )
        if not self.global_zero():
            self._first_choice = request.global_zero
        self._promised |= request.global_zero == self._first_choice != ""
        self.spec, self._joined[request.trainer] = spec, request

    def dismiss(self, trainer: str, why: str) -> None:
        """It counts as gone, and is told why when it tries to join again."""
        self._dismissed[trainer] = why
        self._joined[trainer].limits.origin = ""

    def dismiss_origin(self, origin: str, why: str) -> None:
        for trainer, request in self._joined.items():
            if request.limits.origin == origin:
                self.dismiss(trainer, why)

    def remove(self, trainer: str) -> None:
        self._joined.pop(trainer, None)

    def limits_of(self, trainer: str) -> Limits | None:
        """None unless it has joined."""
        return self._joined[trainer].limits if trainer in self._joined else None

    def all_limits(self) -> list[Limits]:
        return [request.limits for request in self._joined.values()]

    def origin(self) -> str:
        """The ckpt_path that trainers ask for."""
        return next((r.limits.origin for r in self._joined.values() if r.limits.origin), "")

    def live(self) -> list[str]:
        return [trainer for trainer in self._joined if self.is_in(trainer)]

    def gone(self) -> list[str]:
        """The trainers that joined, and whose lease has ended or who were dismissed."""
        return [trainer for trainer in self._joined if not self.is_in(trainer)]

    def is_in(self, trainer: str) -> bool:
        return trainer in self._members() and not self.is_dismissed(trainer)

    def is_dismissed(self, trainer: str) -> bool:
        return trainer in self._dismissed

    def expected(self) -> Iterator[str]:
        """The trainers that stay, with those that are still starting."""
        return (m.id for m in self._members().values() if m.role == TRAINER and self._stays(m.id))

    def is_alone(self, trainer: str) -> bool:
        return not any(other != trainer and self._stays(other) for other in self._joined)

    def describe(self, trainer: str) -> str:
        member = self._members()[trainer]
        return f"{trainer} (pid {member.pid} on {member.host!r})"

    def global_zero(self, *, at_end: bool = False) -> str:
        """The trainer that was so before, or else the one that joined first."""
        counts = self._first_choice in self._joined or self._promised or not at_end
        return next(filter(self._stays, (*[self._first_choice] * counts, *self._joined)), "")

    def demote_global_zero(self) -> bool:
        """Let another be global zero, if there is one. False if the job must wait for it to join."""
        trainer = self.global_zero()
        if trainer in self._joined:
            self._joined[trainer] = self._joined.pop(trainer)
        elif self._promised and trainer:
            return False
        self._first_choice, self._promised = "", False
        return True

    def ask_for_initial(self, folder: str) -> None:
        """Choose a trainer to write its initial values there."""
        self._initializer = next(iter(self.live()), ""), folder

    def lacks_initializer(self) -> bool:
        return self._initializer[0] not in self._members()

    def initial_folder(self, request: JoinRequest) -> str:
        """The folder that this trainer has yet to fill, if any."""
        trainer, folder = self._initializer
        return folder if trainer == request.trainer and folder != request.initial_folder else ""

    def initial(self) -> JoinRequest | None:
        """The request that tells of the initial values, once they are written."""
        trainer, folder = self._initializer
        request = self._joined.get(trainer)
        return request if request and request.initial_folder == folder else None

    def _stays(self, trainer: str) -> bool:
        member = self._members()[trainer] if self.is_in(trainer) else None
        return bool(member and not member.leaving and member.fits <= self.gate.fit.number)


def _nested(first: set[str], second: set[str]) -> bool:
    return first < second or second < first
