"""What the queues of both modes have in common. Pure: time is an argument.

A queue is rebuilt from the ledgers in each generation and term, and is never saved. It hands out
grants of about GRANT_SECONDS, so that asking for more is also how a trainer reports progress, and
a barrier is never far off.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from shoal.data.plan import BatchId, Plan
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Grant

GRANT_SECONDS = 0.25


def pace(batches: int, seconds: float) -> int:
    """The size of the next grant, after one of `batches` took `seconds`."""
    return max(1, int(batches * GRANT_SECONDS / max(seconds, 1e-4)))


class Queue(ABC):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.step = 0  # the steps known to be applied
        self._limit = 0  # no step beyond this one is granted
        self.held = False  # at a barrier: grant only what makes the ledgers equal
        self._max_staleness: int | None = None
        self.urgent: BatchId | None = None  # it goes before a trainer's own tasks
        self._grants: dict[str, Grant] = {}
        self._heard: dict[str, float] = {}

    @abstractmethod
    def take(self, trainer: str, now: float) -> Grant | None:
        """Work for a trainer that has nothing in hand."""

    @abstractmethod
    def report(self, trainer: str, last: Grant | None, done: int, now: float) -> None:
        """The trainer has nothing in hand, and `last` is applied up to index `done`."""

    @abstractmethod
    def observe(self, ledgers: Sequence[job_pb2.Ledger]) -> None:
        """Learn from every shard's ledger. They may have been read at different times."""

    @abstractmethod
    def suspect(self, trainer: str, staged: Collection[int]) -> BatchId | None:
        """The batch that a dead trainer was running, going by the ledgers just observed."""

    @abstractmethod
    def has_applied(self, batch: BatchId) -> bool:
        """As far as is known."""

    @property
    @abstractmethod
    def level(self) -> bool:
        """Whether no trainer is needed to make the ledgers equal, as far as is known."""

    @property
    def busy(self) -> set[str]:
        """The trainers whose work the job is waiting for."""
        return set(self._grants)

    def bound(self, limit: int, max_staleness: int | None) -> None:
        self._limit, self._max_staleness = limit, max_staleness

    def hold(self, held: bool) -> bool:
        """Whether that is a change."""
        changed, self.held = held != self.held, held
        return changed

    def halt(self) -> None:
        """Hold, and do not wait for the rest of what has been granted."""
        self.held = True

    def release(self, trainer: str) -> None:
        """Give a trainer's tasks to others. What it may still push is harmless."""
        self._grants.pop(trainer, None)
        self._heard.pop(trainer, None)

    def stalled(self, now: float, patience: float) -> list[str]:
        patience *= self._plan.local_steps  # a trainer is silent for all of a round
        return sorted(t for t in self.busy if self._heard[t] + patience <= now)
