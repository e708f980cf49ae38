"""What the user's code sees of a job in one trainer, and what it has asked of the job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from shoal.errors import ShoalError
from shoal.proto import job_pb2

VALIDATION_PREFIX = "val_"


class State:
    def __init__(self, *, validates: bool = False) -> None:
        self._validates = validates
        self.dir = Path()
        self.generation = "", 0  # with the job's id, since a new store may count anew
        self.epoch = self.step = self.epoch_steps = 0
        self.global_zero: bool | None = None
        self.means: Mapping[str, float] = {}  # over the epoch so far
        self.hooks = job_pb2.Hooks()  # in a job hook, the copy that goes back to the master
        self.epoch_seconds = 0.0
        self.in_call = False  # a job hook or validation, while training stands still
        self.averaged = False  # in a validation hook, whose weights are the model average
        self.logged = 0  # the step of the last line that this trainer wrote in this generation
        self.stopped = False  # the job has taken in some trainer's should_stop
        self.stop = self.save = False  # asked for here
        self.values: dict[str, float] | None = None  # where log() writes now
        self._shown: dict[str, float] = {}  # by the job hook that is running

    @property
    def metrics(self) -> dict[str, float]:
        return dict(sorted({**self.means, **self.hooks.metrics, **self._shown}.items()))

    @property
    def cut_short(self) -> bool:
        """At an epoch's end: whether some of its steps were not taken."""
        return self.step < (self.epoch + 1) * self.epoch_steps

    @contextmanager
    def collecting(self, *, shown: bool = False) -> Iterator[dict[str, float]]:
        """With `shown`, what is logged is among the metrics at once."""
        outer, values = (self.values, self._shown), dict[str, float]()
        self.values, self._shown = values, values if shown else self._shown
        try:
            yield values
        finally:
            self.values, self._shown = outer

    def monitored(self, name: str, monitor: str | None = None) -> float | None:
        """The metric, unless it was set at an earlier step or may come from a later validation.

        With `monitor`, which says who asks, a name that nothing produces is an error.
        """
        metrics, hooks = self.metrics, self.hooks
        validated, step = hooks.HasField("validated"), hooks.metric_steps.get(name, self.step)
        if name in metrics and (step == self.step or name in self._shown):
            return metrics[name]
        if validated and step == hooks.validated and not self._validates:
            metrics.pop(name, None)  # an earlier run's validation left it
        if name in metrics:
            return None
        if monitor and (validated or not self._validates):
            hint = "" if self._validates else " Those of validation need validation=."
            raise ShoalError(
                f"{monitor} monitors {name!r}, which the job does not produce. Choose from "
                f"{sorted(metrics)}, or produce it with trainer.log().{hint}"
            )
        return None
