"""What the user's code sees of a job in one trainer, and what it has asked of the job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from shoal.data.plan import Plan
from shoal.files import Location
from shoal.proto import job_pb2


class State:
    def __init__(self, *, validates: bool = False, streams: bool = False) -> None:
        self.validates, self.streams = validates, streams
        self.job_dir: Location = Path()
        self.dir: Location = Path()  # the stage's
        self.generation = "", 0  # with the job's id, since a new store may count anew
        self.plan: Plan | None = None
        self.epoch = self.step = 0
        self.val_every_n_steps = 0
        self.batch_number, self.batch_weight = 0, 0.0  # of the batch in hand
        self.validating = False  # that batch
        self.global_zero: bool | None = None
        self.means: Mapping[str, float] = {}  # over the epoch so far
        self.hooks = job_pb2.Hooks()  # in a job hook, the copy that goes back to the master
        self.epoch_seconds = 0.0
        self.in_call = False  # a job hook or validation, while training stands still
        self.in_job_hook = False
        self.averaged = False  # in a validation hook, whose weights are the model average
        self.logged = 0  # the step of the last line that this trainer wrote in this generation
        self.stopped = False  # the job has taken in some trainer's should_stop
        self.stop = self.save = False  # asked for here
        self.values: dict[str, float] | None = None  # where log() writes now
        self.shown: dict[str, float] = {}  # by the job hook that is running

    @property
    def epoch_steps(self) -> int:
        return self.plan.epoch_steps if self.plan else 0

    @property
    def epoch_start(self) -> int:
        """The steps before the current epoch."""
        return self.plan.start_of(self.epoch) if self.plan else 0

    @property
    def metrics(self) -> dict[str, float]:
        return dict(sorted({**self.means, **self.hooks.metrics, **self.shown}.items()))

    @contextmanager
    def collecting(
        self, *, shown: bool = False, validating: bool = False
    ) -> Iterator[dict[str, float]]:
        """With `shown`, what is logged is among the metrics at once."""
        outer, values = (self.values, self.shown, self.validating), dict[str, float]()
        self.values, self.shown = values, values if shown else self.shown
        self.validating = validating
        try:
            yield values
        finally:
            self.values, self.shown, self.validating = outer
