"""Steps this trainer's copy of each scheduler to wherever the job is, backwards too."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shoal.checkpoint import folders
from shoal.errors import ShoalError
from shoal.trainer.failures import blamed
from shoal.trainer.model.optimizers import Optimizers
from shoal.trainer.private_apis import mark_stepped

# The folder of each scheduler's last job, and its state and its optimizer's options at step 0.
_origins: WeakKeyDictionary[LRScheduler, tuple[Path | None, Any]] = WeakKeyDictionary()


class Schedule:
    def __init__(
        self,
        given: LRScheduler | Sequence[LRScheduler] | None,
        interval: str,
        monitor: str,
        optimizers: Optimizers,
    ) -> None:
        self._all = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
        if interval not in ("epoch", "step"):
            raise ShoalError(f"scheduler_interval must be 'epoch' or 'step', not {interval!r}.")
        for scheduler in self._all:
            if not optimizers.includes(getattr(scheduler, "optimizer", None)):
                raise ShoalError(
                    f"The scheduler, a {type(scheduler).__name__}, is not one of this Trainer's "
                    "optimizer. Create it from that optimizer, with torch.optim.lr_scheduler."
                )
        self._by_step, self._optimizers = interval == "step", optimizers
        plateaus = any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self._all)
        if plateaus and self._by_step:
            raise ShoalError("ReduceLROnPlateau steps once an epoch. Leave out scheduler_interval.")
        self.monitor = monitor if plateaus else None
        self.options = b""  # for the push
        self._position = 0
        self._plateau: Mapping[int, float] = {}
        self._counts: list[Any] = []

    def begin(self, folder: Path | None, *, resumes: bool) -> None:
        """A job that this process has run before starts from where its schedulers were then."""
        known = [_origins.get(scheduler) for scheduler in self._all]
        begun = folder and folders.whole(folder)
        again = all(origin and (resumes or (begun and origin[0] == folder)) for origin in known)
        for scheduler, origin in zip(self._all, known, strict=True):
            _origins[scheduler] = folder, origin[1] if origin and again else _snapshot(scheduler)
        self._rewind()
        self._optimizers.describe()

    def follow(self, plateau: Mapping[int, float]) -> None:
        """Take the job's record of the monitored metric, which a rollback may have changed."""
        used = range(self._position) if self.monitor else ()
        if any(repr(plateau.get(epoch)) != repr(self._plateau.get(epoch)) for epoch in used):
            self._rewind()
        self._plateau = dict(plateau)

    def move_to(self, epoch: int, step: int) -> None:
        """Raises Failure if a scheduler raises."""
        target = step if self._by_step else epoch
        if not self._all or (target == self._position and self.options):
            return
        self._check_counts()
        if target < self._position:
            self._rewind()
        with self._optimizers.rescheduling(), blamed("The scheduler"):
            for position in range(self._position, target):
                for scheduler in self._all:
                    if not isinstance(scheduler, ReduceLROnPlateau):
                        scheduler.step()
                    elif position in self._plateau:
                        scheduler.step(self._plateau[position])
        self._position, self._counts = target, self._current_counts()
        self.options = self._optimizers.packed()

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
        return [getattr(scheduler, "last_epoch", None) for scheduler in self._all]

    def _rewind(self) -> None:
        with self._optimizers.rescheduling():
            for scheduler in self._all:
                state, groups = _copied(_origins[scheduler][1], scheduler)
                scheduler.load_state_dict(state)
                for group, options in zip(scheduler.optimizer.param_groups, groups, strict=True):
                    group.update(options)
                mark_stepped(scheduler.optimizer)
        self._position, self.options, self._counts = 0, b"", self._current_counts()


def _snapshot(scheduler: LRScheduler) -> Any:
    groups = scheduler.optimizer.param_groups
    options = [{key: value for key, value in g.items() if key != "params"} for g in groups]
    return _copied((scheduler.state_dict(), options), scheduler)


def _copied(origin: Any, scheduler: LRScheduler) -> Any:
    return copy.deepcopy(origin, {id(scheduler.optimizer): scheduler.optimizer})
