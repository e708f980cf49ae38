"""What a callback can know of the job, and ask of it, beyond the Trainer's own attributes."""

from pathlib import Path

from shoal.checkpoint import kept
from shoal.errors import ShoalError
from shoal.files import for_users
from shoal.job.agenda import is_multiple, kept_name
from shoal.proto.job_pb2 import Hooks
from shoal.trainer.hooks.state import State

_MOST_PREFIX_BYTES = 200


class JobView:
    """`trainer.job`. A kept checkpoint is known by its prefix and its step."""

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def dir(self) -> Path | str:
        """In a bucket, its URL."""
        return for_users(self._state.dir)

    @property
    def generation(self) -> tuple[str, int]:
        """The job's id, and a number that rises whenever steps may have been rolled back."""
        return self._state.generation

    @property
    def steps_per_epoch(self) -> int:
        """In a stream, those of the current segment."""
        return self._state.epoch_steps

    @property
    def epoch_start(self) -> int:
        """The steps before the current epoch."""
        return self._state.epoch_start

    @property
    def is_stream(self) -> bool:
        return self._state.streams

    @property
    def epoch_seconds(self) -> float:
        """In a job hook: how long the epoch has trained."""
        return self._state.epoch_seconds

    @property
    def epoch_cut_short(self) -> bool:
        """At an epoch's end: whether some of its steps were not taken."""
        return self._state.step < self._state.epoch_start + self._state.epoch_steps

    @property
    def between_epoch_ends(self) -> bool:
        """In a validation hook: whether it is one of `val_check_interval`, inside an epoch."""
        return self.epoch_cut_short and is_multiple(self._state.step, self._state.val_every_n_steps)

    def new_metric(self, name: str, required_by: str | None = None) -> float | None:
        """The metric, unless it was set at an earlier step or may come from a later validation.

        With `required_by`, which says who asks, a name that nothing produces is an error.
        """
        state, metrics, hooks = self._state, self._state.metrics, self._state.hooks
        validated, step = hooks.HasField("validated"), hooks.metric_steps.get(name, state.step)
        if name in metrics and (step == state.step or name in state.shown):
            return metrics[name]
        if validated and step == hooks.validated and not state.validates:
            metrics.pop(name, None)  # an earlier run's validation left it
        if required_by and name not in metrics and (validated or not state.validates):
            hint = "" if state.validates else " Those of validation need validation=."
            raise ShoalError(
                f"{required_by} monitors {name!r}, which the job does not produce. Choose from "
                f"{sorted(metrics)}, or produce it with trainer.log().{hint}"
            )
        return None

    def kept_steps(self, prefix: str) -> set[int]:
        return {
            s for name, s in kept.steps(self._state.dir).items() if name == kept_name(prefix, s)
        }

    def keep_checkpoint(self, prefix: str) -> None:
        """Keep the checkpoint of this step."""
        self._decisions().keep.append(kept_name(checked_prefix(prefix), self._state.step))

    def drop_checkpoint(self, prefix: str, step: int) -> None:
        """Delete it, unless some callback's `keeps_checkpoint` objects."""
        self._decisions().drop.append(kept_name(checked_prefix(prefix), step))

    def set_best_checkpoint(self, prefix: str, step: int) -> None:
        """Make it the result's `best_path`."""
        self._decisions().best = kept_name(checked_prefix(prefix), step)

    def _decisions(self) -> Hooks:
        if not self._state.in_job_hook:
            raise ShoalError(
                "Checkpoints can be kept and dropped only in a job hook, such as on_train_epoch_end. "
                "Elsewhere, call trainer.save_checkpoint()."
            )
        return self._state.hooks


def checked_prefix(prefix: object) -> str:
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
