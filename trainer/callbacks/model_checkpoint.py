"""Decides which checkpoints a job keeps. The master then keeps them."""

import math
from typing import Any

from shoal.errors import ShoalError, whole_number
from shoal.trainer.callbacks.monitor import sign_of
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.hooks.job_view import checked_prefix
from shoal.trainer.trainer import Trainer


class ModelCheckpoint(Callback):
    """Keeps whole checkpoints, as `DIR/checkpoints/PREFIX-STEP`.

    Args:
        every_n_train_steps: Save at each multiple of this step.
        every_n_epochs: Save after every so many epochs. With neither, after each.
        prefix: The start of each one's name.
        keep_last: How many of the newest to keep. By default all, or with `monitor` none.
        monitor: A name in `callback_metrics`. The best by it are kept too.
        mode: "min" or "max", whichever is better.
        save_top_k: How many of the best to keep.
    """

    runs_last = True
    _at_each_validation = True  # for one that an earlier release has pickled

    def __init__(
        self,
        *,
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = None,
        prefix: str = "checkpoint",
        keep_last: int | None = None,
        monitor: str | None = None,
        mode: str = "min",
        save_top_k: int = 1,
    ) -> None:
        self._steps = _optional("every_n_train_steps", every_n_train_steps)
        self._epochs = _optional("every_n_epochs", every_n_epochs) or int(not self._steps)
        self._at_each_validation = every_n_epochs is None
        self._keep_last = _optional("keep_last", keep_last)
        self._prefix, self._monitor, self._mode = checked_prefix(prefix), monitor, mode
        self._sign = 0 if monitor is None else sign_of(monitor, mode)
        self._top = whole_number("save_top_k", save_top_k, 1)
        if monitor is None and save_top_k != 1:
            raise ShoalError("save_top_k needs a monitor. To keep the newest, pass keep_last.")
        self._newest: list[int] = []  # steps
        self._best: list[tuple[float, int]] = []  # value and step, best first

    @property
    def best_model_score(self) -> float | None:
        return self._best[0][0] if self._best else None

    @property
    def on_step_end_interval(self) -> int:  # type: ignore[override]
        return self._steps

    def on_fit_start(self, trainer: Trainer) -> None:
        # The state may be from another job's folder, or the user may have deleted some.
        there = trainer.job.kept_steps(self._prefix)
        self._newest = [step for step in self._newest if step in there]
        self._best = [entry for entry in self._best if entry[1] in there]

    def on_step_end(self, trainer: Trainer) -> None:
        value = trainer.job.new_metric(self._monitor) if self._monitor else None
        self._consider(trainer, True, value)

    def on_validation_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._monitor and self._at_each_validation and trainer.job.between_epoch_ends:
            self._consider(trainer, False, trainer.job.new_metric(self._monitor))

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        due = bool(self._epochs) and (trainer.current_epoch + 1) % self._epochs == 0
        value = trainer.job.new_metric(self._monitor, "ModelCheckpoint") if self._monitor else None
        self._consider(trainer, due, value if due or not self._epochs else None)

    def keeps_checkpoint(self, trainer: Trainer, prefix: str, step: int) -> bool:
        if prefix != self._prefix:
            return False
        if self._keep_last or self._monitor:
            return step in self._listed()
        if self._epochs and trainer.job.is_stream:  # nothing says where earlier segments ended
            return True
        intervals = self._steps, self._epochs * trainer.job.steps_per_epoch
        return any(interval and step % interval == 0 for interval in intervals)

    def state_dict(self) -> dict[str, Any]:
        return {"newest": self._newest, "best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._newest = list(state_dict["newest"])
        self._best = [(value, step) for value, step in state_dict["best"]]

    @property
    def state_key(self) -> str:
        return f"{super().state_key}({self._prefix}, {self._monitor}, {self._mode})"

    def _listed(self) -> set[int]:
        return {*self._newest, *(step for _, step in self._best)}

    def _consider(self, trainer: Trainer, due: bool, value: float | None) -> None:
        before, step, job = self._listed(), trainer.global_step, trainer.job
        if due and self._keep_last:
            self._newest = [*(s for s in self._newest if s != step), step][-self._keep_last :]
        if value is not None and not math.isnan(value):
            entries = [*(entry for entry in self._best if entry[1] != step), (value, step)]
            self._best = sorted(entries, key=lambda entry: self._sign * entry[0])[: self._top]
        # Those that are all kept are not listed, or the state would grow without bound.
        if step in self._listed() or (due and not self._monitor):
            job.keep_checkpoint(self._prefix)
        for dropped in before - self._listed():
            job.drop_checkpoint(self._prefix, dropped)
        if self._best:
            job.set_best_checkpoint(self._prefix, self._best[0][1])


def _optional(name: str, value: int | None) -> int:
    return 0 if value is None else whole_number(name, value, 1)
