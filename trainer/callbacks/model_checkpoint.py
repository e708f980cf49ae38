"""Decides which checkpoints a job keeps. The master then keeps them."""

import math
from typing import TYPE_CHECKING, Any

from shoal.checkpoint import kept
from shoal.errors import ShoalError, whole_number
from shoal.job.agenda import kept_name
from shoal.trainer.callbacks.monitor import sign_of
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.hooks.state import State

if TYPE_CHECKING:
    from shoal.trainer.trainer import Trainer

_MOST_PREFIX_BYTES = 200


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
        self._keep_last = _optional("keep_last", keep_last)
        self._prefix, self._monitor, self._mode = _checked(prefix), monitor, mode
        self._sign = 0 if monitor is None else sign_of(monitor, mode)
        self._top = whole_number("save_top_k", save_top_k, 1)
        if monitor is None and save_top_k != 1:
            raise ShoalError("save_top_k needs a monitor. To keep the newest, pass keep_last.")
        self._newest: list[int] = []  # steps
        self._best: list[tuple[float, int]] = []  # value and step, best first

    @property
    def best_model_score(self) -> float | None:
        return self._best[0][0] if self._best else None

    def on_fit_start(self, trainer: "Trainer") -> None:
        # The state may be from another job's folder, or the user may have deleted some.
        there = kept.steps(trainer._state.dir)
        self._newest = [step for step in self._newest if self._name(step) in there]
        self._best = [entry for entry in self._best if self._name(entry[1]) in there]
        if trainer._state.hooks.best not in there:
            trainer._state.hooks.best = ""

    def on_train_epoch_end(self, trainer: "Trainer") -> None:
        state = trainer._state
        due = bool(self._epochs) and (state.epoch + 1) % self._epochs == 0
        value = state.monitored(self._monitor, "ModelCheckpoint") if self._monitor else None
        self._consider(state, due, value if due or not self._epochs else None)

    def state_dict(self) -> dict[str, Any]:
        return {"newest": self._newest, "best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._newest = list(state_dict["newest"])
        self._best = [(value, step) for value, step in state_dict["best"]]

    @property
    def state_key(self) -> str:
        return f"{super().state_key}({self._prefix}, {self._monitor}, {self._mode})"

    def _on_step_end(self, state: State) -> None:
        due = bool(self._steps) and state.step % self._steps == 0
        self._consider(
            state, due, state.monitored(self._monitor) if due and self._monitor else None
        )

    def _wants(self, name: str, epoch_steps: int) -> bool:
        """Whether it keeps a checkpoint that another with its prefix has given up."""
        step = kept.step_of(name) or 0
        if self._keep_last or self._monitor or name != self._name(step):
            return name in self._names()
        return any(n and step % n == 0 for n in (self._steps, self._epochs * epoch_steps))

    def _names(self) -> set[str]:
        return {self._name(step) for step in (*self._newest, *(step for _, step in self._best))}

    def _name(self, step: int) -> str:
        return kept_name(self._prefix, step)

    def _consider(self, state: State, due: bool, value: float | None) -> None:
        before, step, hooks = self._names(), state.step, state.hooks
        if due and self._keep_last:
            self._newest = [*(s for s in self._newest if s != step), step][-self._keep_last :]
        if value is not None and not math.isnan(value):
            entries = [*(entry for entry in self._best if entry[1] != step), (value, step)]
            self._best = sorted(entries, key=lambda entry: self._sign * entry[0])[: self._top]
        # Those that are all kept are not listed, or the state would grow without bound.
        if self._name(step) in self._names() or (due and not self._monitor):
            hooks.keep.append(self._name(step))
        hooks.drop.extend(sorted(before - self._names()))
        if self._best:
            hooks.best = self._name(self._best[0][1])


def _optional(name: str, value: int | None) -> int:
    return 0 if value is None else whole_number(name, value, 1)


def _checked(prefix: object) -> str:
    if (
        isinstance(prefix, str)
        and prefix.isprintable()
        and 0 < len(prefix.encode()) <= _MOST_PREFIX_BYTES
        and kept.step_of(kept_name(prefix, 0)) == 0
    ):
        return prefix
    raise ShoalError(
        f"prefix must be the start of a file's name: printable, without '/' or a leading '.', and of "
        f"1 to {_MOST_PREFIX_BYTES} bytes, unlike {prefix!r}. The folder is the job's."
    )
