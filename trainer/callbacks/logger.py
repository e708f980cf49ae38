"""The job's log."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.errors import ShoalError, whole_number
from shoal.job.means import means_of
from shoal.proto import job_pb2
from shoal.trainer.callbacks import log_files
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.hooks.state import VALIDATION_PREFIX, State

if TYPE_CHECKING:
    from shoal.trainer.trainer import Trainer

log = logging.getLogger("shoal")

_LOSS, _VALIDATION = range(2)


class Logger(Callback):
    """One log for the whole job, through `logging` and in files of JSON lines.

    Args:
        every_n_steps: How many of an epoch's steps each line is about.
        loss_file: Gets those lines. A relative path is in the job's folder; None writes no file.
        validation_file: Gets a line for each validation.
    """

    def __init__(
        self,
        every_n_steps: int = 50,
        *,
        loss_file: str | os.PathLike[str] | None = "loss.log",
        validation_file: str | os.PathLike[str] | None = "validation.log",
    ) -> None:
        self._every = whole_number("every_n_steps", every_n_steps, 1)
        given = (loss_file, validation_file)
        self._files = [None if file is None else Path(file).expanduser() for file in given]
        if self._files[_LOSS] and self._files[_LOSS] == self._files[_VALIDATION]:
            raise ShoalError(f"loss_file and validation_file are both {loss_file!r}. Name two.")
        self._warned = False

    def on_validation_end(self, trainer: "Trainer") -> None:
        state = trainer._state
        ours = {n: value for n, value in state.metrics.items() if n.startswith(VALIDATION_PREFIX)}
        self._write(state, _VALIDATION, {"epoch": state.epoch, "step": state.step}, ours)

    def on_train_epoch_end(self, trainer: "Trainer") -> None:
        state = trainer._state
        steps, seconds = state.step - state.epoch * state.epoch_steps, state.epoch_seconds
        if steps:
            each = 1000 * seconds / steps
            log.info("epoch %d trained for %.3f s, %.2f ms/step", state.epoch, seconds, each)

    def _write_windows(self, state: State, windows: Iterable[job_pb2.Window]) -> None:
        for window in windows:
            if window.step <= state.logged:
                continue
            state.logged = window.step
            place = {"epoch": window.epoch, "step": window.step, "samples": window.records}
            seconds = {"seconds": round(window.seconds, 6)}
            self._write(state, _LOSS, place | seconds, means_of(window.metrics))

    def _write(
        self, state: State, which: int, place: dict[str, Any], metrics: Mapping[str, float]
    ) -> None:
        line = place | {"metrics": metrics}
        try:
            if not log_files.append(state.dir, state.generation, self._files, which, line):
                return
        except OSError as error:
            if not self._warned:
                log.warning("cannot write the log's files, and trains on: %s", error)
            self._warned = True
        fields = [f"{name} {value}" for name, value in place.items()]
        fields += [f"{_plain(name)} {value:.6g}" for name, value in metrics.items()]
        log.info("%s", "  ".join(fields))


def _plain(name: str) -> str:
    return name if re.fullmatch(r"[\w/.@-]+", name) else json.dumps(name)
