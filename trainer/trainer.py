"""The class that users train with."""

import os
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shoal.data.dataset import Dataset
from shoal.errors import ShoalError, whole_number
from shoal.proto import job_pb2, master_pb2
from shoal.trainer import seat
from shoal.trainer.loop import Loop
from shoal.trainer.optimizers import Optimizers
from shoal.trainer.replica import Replica
from shoal.trainer.result import Result
from shoal.trainer.sources import source_of

_MOST_STEPS = 2**62


class Trainer:
    """Trains a model on a job's shards.

    Args:
        model: Its state_dict is what the shards hold. Afterwards it has the final weights.
        optimizer: One of torch.optim's, or a list. It is read here and run on the shards.
        loss: For `fit`: called as `loss(model(inputs), targets)`.
        step_fn: For `fit`, instead: `step_fn(model, batch)` returns the loss, or None to skip.
        mode: "async" applies each batch as it comes. "sync" gives the same bits on any cluster.
        batches_per_step: In sync mode, how many batches make one step.
        max_staleness: In async mode, how many batches a trainer may be ahead of the slowest.
        skip_nonfinite: Skip a batch whose gradient is not finite, instead of failing the job.
        dir: The job's folder, when the script starts the job itself.
        seed: Decides the shuffling, and the random numbers of each batch.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        loss: Callable[[Any, Any], torch.Tensor] | None = None,
        step_fn: Callable[[Any, Any], torch.Tensor | None] | None = None,
        mode: str = "async",
        batches_per_step: int | None = None,
        max_staleness: int | None = None,
        skip_nonfinite: bool = False,
        dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
    ) -> None:
        if loss is not None and step_fn is not None:
            raise ShoalError("Pass loss or step_fn, not both.")
        self.model, self.optimizer = model, optimizer
        self._loss, self._step_fn, self._skip_nonfinite = loss, step_fn, skip_nonfinite
        self._batches_per_step, self._max_staleness = _check_mode(
            mode, batches_per_step, max_staleness
        )
        self._dir = None if dir is None else Path(dir).expanduser().resolve()
        self._seed = whole_number("seed", seed, 0, 2**64 - 1)
        self._loop: Loop | None = None
        self._iterator: Callable[[], Generator[Any, None, None] | None] = lambda: None
        Replica(model, Optimizers(optimizer))  # refuse early what a job would refuse

    def fit(
        self,
        data: Dataset | DataLoader[Any],
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
    ) -> Result:
        """Train until the job's totals reach either limit."""
        if self._loss is None and self._step_fn is None:
            raise ShoalError("fit needs a loss. Pass loss= or step_fn= to the Trainer.")
        loop, batches = self._start(data, max_epochs, max_steps)
        with closing(batches):
            for batch in batches:
                try:
                    self._train_on(batch, loop)
                except BaseException as error:
                    if isinstance(error, ShoalError) or not isinstance(error, Exception):
                        batches.throw(error)
                    loop.fail_batch(error)
        assert loop.result
        return loop.result

    def batches(
        self,
        data: Dataset | DataLoader[Any],
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
    ) -> Iterator[Any]:
        """This trainer's share of the job's batches. Each needs one `step()` or one `skip()`."""
        return self._start(data, max_epochs, max_steps)[1]

    def step(self) -> None:
        """Submit the batch's gradients, and clear them."""
        self._running("step").step_batch()

    def skip(self) -> None:
        """Leave the batch out. It is listed in the result."""
        self._running("skip").skip_batch("skip() was called")

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Add the batch's value to a mean over the job's epoch. Call it before `step()`."""
        number = value.item() if isinstance(value, torch.Tensor) else float(value)
        self._running("log").log_value(name, number)

    @property
    def current_epoch(self) -> int:
        """The job's epoch, counted from 0."""
        return self._loop.epoch if self._loop else 0

    @property
    def global_step(self) -> int:
        """The steps that the job had applied when the model's weights were fetched."""
        return self._loop.step if self._loop else 0

    @property
    def is_global_zero(self) -> bool:
        """True in one live trainer of the job."""
        if self._loop and self._loop.global_zero is not None:
            return self._loop.global_zero
        return seat.on_cluster is None or seat.on_cluster.is_oldest()

    def _start(
        self, data: object, max_epochs: int | None, max_steps: int | None
    ) -> tuple[Loop, Generator[Any, None, None]]:
        if max_epochs is None and max_steps is None:
            raise ShoalError("The job has no end. Pass max_epochs or max_steps.")
        source = source_of(data)
        limits = master_pb2.Limits(
            max_epochs=None if max_epochs is None else whole_number("max_epochs", max_epochs, 0),
            max_steps=None
            if max_steps is None
            else whole_number("max_steps", max_steps, 0, _MOST_STEPS),
            max_staleness=self._max_staleness,
            max_bad_records=source.max_bad_records,
        )
        if unfinished := self._iterator():
            unfinished.close()
        optimizers = Optimizers(self.optimizer)
        replica = Replica(self.model, optimizers)
        spec = job_pb2.Spec(
            data=source.described,
            tensors=replica.tensors,
            groups=optimizers.groups,
            batches_per_step=self._batches_per_step,
            seed=self._seed,
        )
        self._loop = Loop(
            spec, limits, replica, optimizers, source, self._dir, self._skip_nonfinite
        )
        batches = self._loop.batches()
        # Weak, so that leaving the `for` loop closes the generator at once.
        self._iterator = weakref.ref(batches)
        seat.open_loops.add(batches)
        return self._loop, batches

    def _running(self, verb: str) -> Loop:
        iterator: Any = self._iterator()
        if not self._loop or not iterator or not iterator.gi_suspended:
            raise ShoalError(
                f"trainer.{verb}() belongs inside `for batch in trainer.batches(...)`."
            )
        return self._loop

    def _train_on(self, batch: Any, loop: Loop) -> None:
        if self._step_fn is not None:
            loss = self._step_fn(self.model, batch)
            if loss is None:
                loop.skip_batch("step_fn returned None")
                return
        elif self._loss is not None and isinstance(batch, tuple | list) and len(batch) == 2:
            loss = self._loss(self.model(batch[0]), batch[1])
        else:
            raise ShoalError(
                f"loss= needs batches of (inputs, targets), but this one is a {type(batch).__name__}. "
                "Have decode return that pair, or pass step_fn=."
            )
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            what = f"of shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise ShoalError(
                f"The loss must be a tensor of one number, not {what}. Return its mean."
            )
        loss.backward()
        loop.metrics["train_loss"] = loss.item()
        loop.step_batch()


def _check_mode(
    mode: str, batches_per_step: int | None, max_staleness: int | None
) -> tuple[int, int | None]:
    if mode == "sync":
        if batches_per_step is None:
            raise ShoalError(
                "mode='sync' needs batches_per_step: the batches in one step, whatever the number "
                "of trainers. Set it to the most trainers that you will use."
            )
        if max_staleness is not None:
            raise ShoalError(
                "max_staleness is for mode='async'; sync is never stale. Leave it out."
            )
        return whole_number("batches_per_step", batches_per_step, 1), None
    if mode != "async":
        raise ShoalError(f"mode must be 'async' or 'sync', not {mode!r}.")
    if batches_per_step is not None:
        raise ShoalError("batches_per_step is for mode='sync'. Set that, or leave it out.")
    return 0, None if max_staleness is None else whole_number("max_staleness", max_staleness, 0)
