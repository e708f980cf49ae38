"""Steps this trainer's copy of each scheduler to wherever the job is, backwards too."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shoal.errors import ShoalError
from shoal.proto.job_pb2 import ScheduleState
from shoal.trainer.failures import blamed
from shoal.trainer.optim.optimizers import Optimizers
from shoal.trainer.optim.schedule_state import StateCodec
from shoal.trainer.private_apis import mark_stepped

# The stage of each scheduler's last fit, and its state and its optimizer's options at step 0.
_origins: WeakKeyDictionary[LRScheduler, tuple[object, Any]] = WeakKeyDictionary()
_WORTH_SKIPPING_STEPS = 32


class Schedule:
    def __init__(
        self,
        given: LRScheduler | Sequence[LRScheduler] | None,
        interval: str,
        monitor: str,
        optimizers: Optimizers,
    ) -> None:
        self.all = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
        if interval not in ("epoch", "step"):
            raise ShoalError(f"scheduler_interval must be 'epoch' or 'step', not {interval!r}.")
        for scheduler in self.all:
            if not optimizers.includes(getattr(scheduler, "optimizer", None)):
                raise ShoalError(
                    f"The scheduler, a {type(scheduler).__name__}, is not one of this Trainer's "
                    "optimizer. Create it from that optimizer, with torch.optim.lr_scheduler."
                )
        self.by_step, self._optimizers = interval == "step" and bool(self.all), optimizers
        plateaus = any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self.all)
        if plateaus and self.by_step:
            raise ShoalError("ReduceLROnPlateau steps once an epoch. Leave out scheduler_interval.")
        self.monitor = monitor if plateaus else None
        self.options = b""  # for the push, since the shards may have begun with other values
        self.at_rest = False  # every rate is 0
        self._position = 0
        self._plateau: Mapping[int, float] = {}
        self._counts: list[Any] = []
        self._recent = ScheduleState()  # the job's

    def begin(self, stage: object, *, resumes: bool, begun: Callable[[], bool]) -> None:
        """A stage that this process has `begun` before starts from where its schedulers were then."""
        known = [_origins.get(scheduler) for scheduler in self.all]
        again = all(origin and (resumes or (origin[0] == stage and begun())) for origin in known)
        for scheduler, origin in zip(self.all, known, strict=True):
            _origins[scheduler] = (
                stage,
                origin[1] if origin and again else _copied(_state(scheduler), scheduler),
            )
        self._codec = StateCodec(self._origins(), [type(scheduler) for scheduler in self.all])
        self._rewind()
        self._optimizers.describe()

    def packed(self) -> ScheduleState | None:
        """For trainers that join later. To replay epochs costs too little for that."""
        if not self.by_step:
            return None
        return self._codec.pack(self._position, [_state(scheduler) for scheduler in self.all])

    def hear(self, recent: ScheduleState) -> None:
        if self.by_step and self._codec.fits(recent):
            self._recent = recent

    def follow(self, plateau: Mapping[int, float]) -> None:
        """Take the job's record of the monitored metric, which a rollback may have changed."""
        used = range(self._position) if self.monitor else ()
        if any(repr(plateau.get(epoch)) != repr(self._plateau.get(epoch)) for epoch in used):
            self._rewind()
        self._plateau = dict(plateau)

    def move_to(self, epoch: int, step: int) -> None:
        """Raises Failure if a scheduler raises."""
        target = step if self.by_step else epoch
        if target == self._position and self.options:
            return
        self._check_counts()
        start, recent = self._position if target >= self._position else 0, self._recent
        # Not the target's own state: a step() must follow, in case a lambda has been changed.
        if start + _WORTH_SKIPPING_STEPS < recent.step < target:
            self._set(self._codec.unpack(recent), recent.step)
        elif target < self._position:
            self._rewind()
        with self._optimizers.rescheduling(), blamed("The scheduler"):
            for position in range(self._position, target):
                for scheduler in self.all:
                    if not isinstance(scheduler, ReduceLROnPlateau):
                        scheduler.step()
                    elif position in self._plateau:
                        scheduler.step(self._plateau[position])
        self._position, self._counts = target, self._current_counts()
        self.options, self.at_rest = self._optimizers.packed(), self._optimizers.at_rest()

    def check_unchanged(self) -> None:
        """Refuse a change that the user's code has made to an optimizer or a scheduler."""
        self._optimizers.check_unchanged()
        self._check_counts()

    def _check_counts(self) -> None:
        """For a scheduler with a step() of its own, which the optimizers' guard does not see."""
        if self._counts and self._counts != self._current_counts():
            raise ShoalError(
                "scheduler.step() was called, but the Trainer steps it. Remove the call."
            )

    def _current_counts(self) -> list[Any]:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self.all]

    def _origins(self) -> list[Any]:
        return [_origins[scheduler][1] for scheduler in self.all]

    def _rewind(self) -> None:
        self._set(self._origins(), 0)

    def _set(self, states: Sequence[Any], position: int) -> None:
        with self._optimizers.rescheduling():
            for scheduler, saved in zip(self.all, states, strict=True):
                state, groups = _copied(saved, scheduler)
                scheduler.load_state_dict(state)
                for group, options in zip(scheduler.optimizer.param_groups, groups, strict=True):
                    group.update(options)
                mark_stepped(scheduler.optimizer)
        self._position, self.options, self._counts = position, b"", self._current_counts()


def _state(scheduler: LRScheduler) -> Any:
    groups = scheduler.optimizer.param_groups
    options = [{key: value for key, value in g.items() if key != "params"} for g in groups]
    return scheduler.state_dict(), options


def _copied(origin: Any, scheduler: LRScheduler) -> Any:
    return copy.deepcopy(origin, {id(scheduler.optimizer): scheduler.optimizer})
