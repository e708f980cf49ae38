"""Ends a job whose metric has stopped improving."""

import logging
import math
from typing import Any

from shoal.errors import real_number, whole_number
from shoal.trainer.callbacks.monitor import sign_of
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.trainer import Trainer

log = logging.getLogger("shoal")


class EarlyStopping(Callback):
    """Checks a metric after each whole epoch that has a new value of it, and at `val_check_interval`.

    Args:
        monitor: A name in `callback_metrics`.
        min_delta: A change of this much or less is no improvement.
        patience: How many checks in a row without improvement end the job.
        mode: "min" or "max", whichever is better.
        check_finite: Whether a value that is not finite ends the job at once.
    """

    runs_last = True

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        *,
        mode: str = "min",
        check_finite: bool = True,
    ) -> None:
        self._monitor, self._mode, self._sign = monitor, mode, sign_of(monitor, mode)
        self._min_delta = real_number("min_delta", min_delta, 0)
        self._patience, self._check_finite = whole_number("patience", patience, 0), check_finite
        self.best_score: float | None = None
        self.wait_count = 0

    def on_validation_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        job = trainer.job
        if job.between_epoch_ends and (value := job.new_metric(self._monitor)) is not None:
            self._check(trainer, value)

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        value = trainer.job.new_metric(self._monitor, "EarlyStopping")
        if value is not None and not trainer.job.epoch_cut_short:
            self._check(trainer, value)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "wait_count": self.wait_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score, self.wait_count = state_dict["best_score"], state_dict["wait_count"]

    @property
    def state_key(self) -> str:
        return f"{super().state_key}({self._monitor}, {self._mode})"

    def _check(self, trainer: Trainer, value: float) -> None:
        name = self._monitor
        best = math.inf if self.best_score is None else self._sign * self.best_score
        if self._check_finite and not math.isfinite(value):
            log.info("stops early: %r is %s", name, value)
            trainer.should_stop = True
        elif self._sign * value + self._min_delta < best:
            self.best_score, self.wait_count = value, 0
        else:
            self.wait_count += 1
            if self.wait_count >= self._patience:
                log.info("stops early: %r has not improved in %d checks", name, self.wait_count)
                trainer.should_stop = True
