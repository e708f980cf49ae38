"""Shows the job's progress: a bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING

from shoal.data.plan import Plan, ceil_div
from shoal.process import logs

if TYPE_CHECKING:
    import rich.progress

_LINE_SECONDS = 10.0
_RATE_SECONDS = 10.0


class Progress:
    def __init__(self, plan: Plan, segment: int = 0, *, lines: bool = True) -> None:
        """A stream has one for each `segment`, which it counts from 1."""
        self._plan, self._segment, self._lines = plan, segment, lines
        self._seen: deque[tuple[float, int]] = deque()  # (when, step), for the rate
        self._total = self._printed_step = 0
        self._printed_at = 0.0
        self._bar: rich.progress.Progress | None = None

    def show(self, step: int, total: int, loss: float | None) -> None:
        now, seen, plan = time.monotonic(), self._seen, self._plan
        if not (total := plan.start_of(self._segment) if self._segment else total):
            return
        if not seen or step < seen[-1][1]:  # the start, or a rollback
            seen.clear()
            self._printed_at, self._printed_step = now, step
        seen.append((now, step))
        while len(seen) > 2 and seen[1][0] < now - _RATE_SECONDS:
            seen.popleft()
        self._total = total
        if sys.stderr.isatty() and not logs.is_json():
            self._draw(step, loss)
        elif (step < total or self._segment) and (
            plan.place(step)[0] > plan.place(self._printed_step)[0]
            or (now > self._printed_at + _LINE_SECONDS and step > self._printed_step)
        ):
            self._print(step, loss)

    def finish(self, step: int, loss: float | None) -> None:
        if self._seen and (self._bar or not self._segment or step > self._printed_step):
            self._seen.append((time.monotonic(), step))
            self._total = step
            (self._draw if self._bar else self._print)(step, loss)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _print(self, step: int, loss: float | None) -> None:
        if not self._lines:
            return
        self._printed_at, self._printed_step = time.monotonic(), step
        line = f"{self._epoch(step)}  step {step}/{self._total}  {self._rest(step, loss)}"
        logs.show(line, logging.INFO)

    def _draw(self, step: int, loss: float | None) -> None:
        if not self._bar:
            from rich import console, progress  # here, so that a pipe's start-up does not pay

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(bar_width=None),
                progress.TextColumn("{task.fields[rest]}"),
                console=console.Console(stderr=True),
                redirect_stdout=sys.stdout.isatty(),
                refresh_per_second=4,
            )
            self._bar.add_task("", rest="")
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0],
            description=self._epoch(step),
            completed=step - self._plan.first_step,
            total=self._total - self._plan.first_step,
            rest=self._rest(step, loss),
        )

    def _epoch(self, step: int) -> str:
        if self._segment:
            return f"segment {self._segment}"
        per_epoch = self._plan.epoch_steps
        return f"epoch {max(1, ceil_div(step, per_epoch))}/{ceil_div(self._total, per_epoch)}"

    def _rest(self, step: int, loss: float | None) -> str:
        parts = [] if loss is None else [f"loss {loss:.4g}"]
        (then, first), (now, _) = self._seen[0], self._seen[-1]
        if step > first and now > then:
            rate = (step - first) / (now - then)
            parts.append(
                f"{rate * self._plan.epoch_records / self._plan.epoch_steps:,.0f} samples/s"
            )
            parts.append(f"{timedelta(seconds=round(max(0, self._total - step) / rate))} left")
        return "  ".join(parts)
