"""The job's log."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError, whole_number
from shoal.files import location
from shoal.trainer.callbacks import log_files
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.trainer import Trainer

log = logging.getLogger("shoal")

_LOSS, _VALIDATION, _SEGMENTS = range(3)


class Logger(Callback):
    """One log for the whole job, through `logging` and in files of JSON lines.

    Args:
        every_n_steps: How many of an epoch's steps each line is about.
        loss_file: Gets those lines. A relative path is in the job's folder; None writes no file.
        validation_file: Gets a line for each validation.
        segment_file: Gets a line for each segment of a Stream.
    """

    runs_last = True

    def __init__(
        self,
        every_n_steps: int = 50,
        *,
        loss_file: str | os.PathLike[str] | None = "loss.log",
        validation_file: str | os.PathLike[str] | None = "validation.log",
        segment_file: str | os.PathLike[str] | None = "segments.log",
    ) -> None:
        self._every = whole_number("every_n_steps", every_n_steps, 1)
        given = (loss_file, validation_file, segment_file)
        self._files = [None if file is None else Path(file).expanduser() for file in given]
        if self._files[_LOSS] and self._files[_LOSS] == self._files[_VALIDATION]:
            raise ShoalError(f"loss_file and validation_file are both {loss_file!r}. Name two.")
        if self._files[_SEGMENTS] in self._files[:_SEGMENTS]:
            self._files[_SEGMENTS] = None  # a file has one line for each step
        self._warned = False

    @property
    def on_log_interval(self) -> int:  # type: ignore[override]
        return self._every

    def on_log(self, trainer: Trainer, model: object, line: dict[str, Any]) -> None:
        self._write(trainer, _LOSS, line)

    def on_validation_end(self, trainer: Trainer) -> None:
        self._write(trainer, _VALIDATION, _line_of(trainer, "val_"))

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        epoch, seconds = trainer.current_epoch, trainer.job.epoch_seconds
        if trainer.job.is_stream:
            self._write(trainer, _SEGMENTS, _line_of(trainer, "train_"))
        if steps := trainer.global_step - trainer.job.epoch_start:
            each = 1000 * seconds / steps
            log.info("epoch %d trained for %.3f s, %.2f ms/step", epoch, seconds, each)

    def _write(self, trainer: Trainer, which: int, line: dict[str, Any]) -> None:
        job = trainer.job
        try:
            if not log_files.append(location(job.dir), job.generation, self._files, which, line):
                return
        except OSError as error:
            if not self._warned:
                log.warning("cannot write the log's files, and trains on: %s", error)
            self._warned = True
        fields = [f"{name} {value}" for name, value in line.items() if name != "metrics"]
        fields += [f"{_plain(name)} {value:.6g}" for name, value in line["metrics"].items()]
        log.info("%s", "  ".join(fields))


def _line_of(trainer: Trainer, prefix: str) -> dict[str, Any]:
    ours = {n: value for n, value in trainer.callback_metrics.items() if n.startswith(prefix)}
    return {"epoch": trainer.current_epoch, "step": trainer.global_step, "metrics": ours}


def _plain(name: str) -> str:
    return name if re.fullmatch(r"[\w/.@-]+", name) else json.dumps(name)
