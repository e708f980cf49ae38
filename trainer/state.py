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
        self.averaged = False  # in a validation hook, whose weights are the model average
        self.logged = 0  # the step of the last line that this trainer wrote in this generation
        self.stopped = False  # the job has taken in some trainer's should_stop
        self.stop = self.save = False  # asked for here
        self.values: dict[str, float] | None = None  # where log() writes now

    @property
    def metrics(self) -> dict[str, float]:
        return dict(sorted({**self.means, **self.hooks.metrics}.items()))

    @property
    def cut_short(self) -> bool:
        """At an epoch's end: whether some of its steps were not taken."""
        return self.step < (self.epoch + 1) * self.epoch_steps

    @contextmanager
    def collecting(self) -> Iterator[dict[str, float]]:
        outer, values = self.values, dict[str, float]()
        self.values = values
        try:
            yield values
        finally:
            self.values = outer

    def monitored(self, name: str, monitor: str | None = None) -> float | None:
        """The metric, unless it is from an earlier validation or may be from a later one.

        With `monitor`, which says who asks, a name that nothing produces is an error.
        """
        metrics, hooks = self.metrics | (self.values or {}), self.hooks
        validated = hooks.HasField("validated")
        if name in metrics:
            old = validated and name.startswith(VALIDATION_PREFIX) and hooks.validated != self.step
            return None if old and name not in (self.values or ()) else metrics[name]
        if monitor and (validated or not self._validates):
            hint = "" if self._validates else " Those of validation need validation=."
            raise ShoalError(
                f"{monitor} monitors {name!r}, which the job does not produce. Choose from "
                f"{sorted(metrics)}, or produce it with trainer.log().{hint}"
            )
        return None
