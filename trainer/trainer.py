"""The class that users train with."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from shoal.checkpoint import kept
from shoal.data.dataset import Dataset
from shoal.data.stream.stream import Stream
from shoal.errors import ShoalError, real_number, whole_number
from shoal.files import given_location
from shoal.job.agenda import SAVED, kept_name
from shoal.lane.payload import COMPRESSIONS
from shoal.process.settings import resolved
from shoal.proto import master_pb2
from shoal.trainer.batches.sources import StreamSource, source_of
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.hooks.callbacks import Callbacks
from shoal.trainer.hooks.job_view import JobView
from shoal.trainer.hooks.runner import HookRunner
from shoal.trainer.hooks.state import State
from shoal.trainer.hooks.validation import Validation, validate_here
from shoal.trainer.lightning.module import Hooks, Steps
from shoal.trainer.model.averaging import ModelAverage, describe_averaging, final_average
from shoal.trainer.model.buffers import check_buffer_merge
from shoal.trainer.model.devices import choose_device
from shoal.trainer.model.metrics import Metrics
from shoal.trainer.model.objective import Loss, Objective, StepFn
from shoal.trainer.model.tensors import named_tables, unwrapped
from shoal.trainer.optim.optimizers import Optimizers
from shoal.trainer.optim.schedule import Schedule
from shoal.trainer.options import Options, check_limits, check_local_steps, check_mode
from shoal.trainer.result import Result
from shoal.trainer.run import joining
from shoal.trainer.run.fit import Fit
from shoal.trainer.run.loop import BatchLoop
from shoal.trainer.run.rehearsal import Rehearsal, needs_rehearsal
from shoal.trainer.serving.predict import PredictFn, predict

Data = Dataset | DataLoader[Any]


class Trainer:
    """Trains a model on a job's shards.

    Args:
        model: Its state_dict is what the shards hold. Afterwards it has the final weights.
        optimizer: A torch optimizer, or a list. It is read here and run on the shards.
        loss: For `fit`: called as `loss(model(inputs), targets)`.
        step_fn: For `fit`, instead: `step_fn(model, batch)` returns the loss, or None to skip, or
            the loss and then the arguments of the metrics.
        mode: "async" applies each batch as it comes. "sync" gives the same bits on any cluster.
        batches_per_step: In sync mode, how many batches make one step.
        local_steps: In sync mode, a trainer runs the optimizer itself through rounds of so many
            batches. A step is then the mean of `batches_per_step` rounds.
        max_staleness: In async mode, how many batches a trainer may be ahead of the slowest.
        scale_by_staleness: In async mode, lower the rate of a gradient from older weights.
        scheduler: One of torch.optim.lr_scheduler's, or a list. The Trainer steps it.
        scheduler_interval: "epoch" or "step".
        scheduler_monitor: The metric that ReduceLROnPlateau follows.
        metrics: torchmetrics objects for validation, by name. A Stream reports them as it trains too.
        gradient_clip_val: The largest norm of the gradients.
        gradient_clip_scope: "batch" clips each batch's gradients, and "step" their mean in a step.
        averaging: A ModelAverage, which validation then uses.
        compression: "bf16" or "fp16" halves what travels between hosts. The shards keep float32.
        device: "cpu", "cuda", "cuda:N" or "auto". By default, where the model is.
        skip_nonfinite: Skip a batch whose gradient is not finite, instead of failing the job.
        batch_weight: `batch_weight(batch)` gives a batch's share in its step and in logged means,
            such as its tokens. By default that is its records.
        buffer_merge: For patterns of buffers' names, how a step merges what its batches did to them:
            "mean", "increase" or "last".
        dir: The job's folder, when the script starts the job itself.
        seed: Decides the shuffling, and the random numbers of each batch.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        loss: Loss | None = None,
        step_fn: StepFn | None = None,
        mode: str = "async",
        batches_per_step: int | None = None,
        local_steps: int | None = None,
        max_staleness: int | None = None,
        scale_by_staleness: bool = False,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        scheduler_interval: str = "epoch",
        scheduler_monitor: str = "val_loss",
        metrics: Mapping[str, nn.Module] | Sequence[nn.Module] | nn.Module | None = None,
        gradient_clip_val: float | None = None,
        gradient_clip_scope: str = "batch",
        averaging: ModelAverage | None = None,
        compression: str | None = None,
        device: str | torch.device | None = None,
        skip_nonfinite: bool = False,
        batch_weight: Callable[[Any], float | torch.Tensor] | None = None,
        buffer_merge: Mapping[str, str] | None = None,
        dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
    ) -> None:
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        batches_per_step, max_staleness = check_mode(mode, batches_per_step, max_staleness)
        local_steps = check_local_steps(local_steps, sync=bool(batches_per_step))
        if scale_by_staleness and batches_per_step:
            raise ShoalError(
                "scale_by_staleness is for mode='async'; sync is never stale. Leave it out."
            )
        if compression not in (None, *COMPRESSIONS):
            raise ShoalError(f"compression must be 'bf16', 'fp16' or None, not {compression!r}.")
        if gradient_clip_scope not in ("batch", "step"):
            raise ShoalError(
                f"gradient_clip_scope must be 'batch' or 'step', not {gradient_clip_scope!r}."
            )
        if not (batch_weight is None or callable(batch_weight)):
            raise ShoalError(f"batch_weight must be a function of the batch, not {batch_weight!r}.")
        self.device = choose_device(device, unwrapped(model))
        self._checked = Options(
            model=model,
            device=self.device,
            objective=Objective(loss, step_fn),
            metrics=Metrics(metrics, self.device),
            batches_per_step=batches_per_step,
            local_steps=local_steps,
            max_staleness=max_staleness,
            scale_by_staleness=scale_by_staleness,
            gradient_clip_val=real_number("gradient_clip_val", gradient_clip_val or 0, 0),
            clips_steps=gradient_clip_scope == "step" and batches_per_step > 1 and not local_steps,
            batch_weight=batch_weight,
            buffer_merge=check_buffer_merge(buffer_merge),
            averaging=describe_averaging(averaging),
            compression=compression or "",
            skip_nonfinite=skip_nonfinite,
            dir=None if dir is None else resolved(dir),
            seed=whole_number("seed", seed, 0, 2**64 - 1),
        )
        if device is not None:
            model.to(self.device)
        self._scheduling = scheduler_interval, scheduler_monitor
        self._state = State()
        self._module_hooks: Callback | None = None
        self._fit: Fit | None = None
        self._iterator: Callable[[], Any] = lambda: None  # the fit's generator, while it lives
        if optimizer is None:
            return
        # Refuse early what a job would refuse.
        optimizers = Optimizers(optimizer)
        if not needs_rehearsal(model):
            self._checked.replica(optimizers)
        Schedule(scheduler, *self._scheduling, optimizers)

    @classmethod
    def from_lightning(cls, module: nn.Module, **options: Any) -> Self:
        """A Trainer that runs a LightningModule's steps, optimizers and hooks.

        Args:
            options: The Trainer's others. As in Lightning, a whole step's gradient is clipped.
        """
        steps = Steps(module)
        configured = steps.set_up()
        if taken := options.keys() & {"loss", "step_fn", "metrics", *configured}:
            raise ShoalError(f"The module gives the Trainer its {min(taken)}. Leave that out.")
        options.setdefault("gradient_clip_scope", "step")
        trainer = cls(module, **configured, **options)
        trainer._checked = replace(trainer._checked, objective=steps)
        trainer._checked.metrics.carry(module)
        steps.facade.connect(trainer, lambda: trainer._state, trainer._checked.metrics)
        trainer._module_hooks = hooks if (hooks := Hooks(module, steps.facade)).wanted else None
        return trainer

    def fit(
        self,
        data: Data | Stream,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        validation: Data | None = None,
        val_every_n_epochs: int = 1,
        val_check_interval: int | None = None,
        callbacks: Callback | Iterable[Callback] | None = (),
        ckpt_path: str | os.PathLike[str] | None = None,
    ) -> Result:
        """Train until the job's totals reach either limit, or `should_stop` is set.

        A Stream needs no limit. Each of its segments counts as an epoch.

        Args:
            validation: Data to validate on, after every `val_every_n_epochs` epochs.
            val_check_interval: Validate after every so many steps too.
            ckpt_path: A checkpoint to go on from, in place of the job's latest.
        """
        objective = self._checked.objective
        objective.require("fit")
        fit, batches = self._start(
            data,
            max_epochs,
            max_steps,
            validation,
            val_every_n_epochs,
            val_check_interval,
            callbacks,
            ckpt_path,
        )
        run = fit.progressive.running(objective)
        with closing(batches):
            for batch in batches:
                try:
                    loss = run(self.model, batch)
                    if loss is None:
                        fit.current.skip_batch("step_fn returned None")
                    else:
                        loss.backward()
                        fit.current.step_batch(loss)
                except BaseException as error:
                    if isinstance(error, ShoalError) or not isinstance(error, Exception):
                        batches.throw(error)
                    fit.current.fail_batch(error)
        assert fit.result
        return fit.result

    def batches(
        self,
        data: Data | Stream,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        validation: Data | None = None,
        val_every_n_epochs: int = 1,
        val_check_interval: int | None = None,
        callbacks: Callback | Iterable[Callback] | None = (),
        ckpt_path: str | os.PathLike[str] | None = None,
    ) -> Iterator[Any]:
        """This trainer's share of the job's batches. Each needs one `step()` or one `skip()`."""
        return self._start(
            data,
            max_epochs,
            max_steps,
            validation,
            val_every_n_epochs,
            val_check_interval,
            callbacks,
            ckpt_path,
        )[1]

    def step(self) -> None:
        """Submit the batch's gradients, and clear them."""
        self._with_batch("step").step_batch()

    def skip(self) -> None:
        """Leave the batch out. It is listed in the result."""
        self._with_batch("skip").skip_batch("skip() was called")

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Add a batch's value to a job-wide mean, before `step()`. In a job hook, set the value."""
        if (values := self._state.values) is None:
            self._with_batch("log")
            assert self._fit
            raise self._fit.loop.refuse_log()
        values[_metric_name(name)] = float(value.item() if torch.is_tensor(value) else value)

    def validate(self, data: Data) -> dict[str, float]:
        """The metrics of all of the data, computed in this process."""
        options, fit, state = self._options, self._fit, self._state
        if options.averaging and self._in_job and not state.averaged:
            raise ShoalError(
                "validate() would miss the model average, which is on the shards while the job "
                "runs. Pass validation= to fit, or call it in on_validation_end or after the job."
            )
        if self._in_job and not state.in_call and named_tables(self.model):
            raise ShoalError(
                "validate() would read tables that others are training. Pass validation= to fit, or "
                "call it in a job hook or after the job."
            )
        with final_average(self.model, fit.checkpoint if fit and options.averaging else None):
            metrics = validate_here(data, options, state)
        if not self._in_job:
            state.hooks.metrics.update(metrics)
        return metrics

    def predict(
        self, data: Data, *, output: str | os.PathLike[str], predict_fn: PredictFn | None = None
    ) -> None:
        """Write the model's outputs for each record, as Parquet. The job's trainers share the work.

        Args:
            output: A folder or URL. It must be empty, or have what this same call has begun.
            predict_fn: From (model, batch) to a dict of columns. By default the model's output.
        """
        if self._in_job:
            raise ShoalError("predict() needs weights that stand still. Call it after the fit.")
        job_dir = joining.script and joining.script.handle.settings.dir
        if self._fit and self._fit.result:
            job_dir = self._state.job_dir
        predict(data, given_location(output), predict_fn, self._options, job_dir or None)

    def save_checkpoint(self) -> None:
        """Have the job keep a checkpoint as `saved-STEP`, at its next barrier."""
        state = self._state
        if self._in_job:
            state.save = True
        elif not (checkpoint := self._fit and self._fit.checkpoint):
            raise ShoalError("There is no job to save. Call save_checkpoint() in or after one.")
        elif self.is_global_zero:
            kept.keep(state.dir, checkpoint, kept_name(SAVED, state.step))

    @property
    def current_epoch(self) -> int:
        """The job's epoch, counted from 0."""
        return self._state.epoch

    @property
    def global_step(self) -> int:
        """The steps that the job had applied when the model's weights were fetched."""
        return self._state.step

    @property
    def callback_metrics(self) -> dict[str, float]:
        """The job's means over the epoch so far, and what its last validation gave."""
        return self._state.metrics

    @property
    def should_stop(self) -> bool:
        """Set it in any trainer to end the job in order."""
        return self._state.stop or self._state.stopped

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._state.stop = bool(value)

    @property
    def is_global_zero(self) -> bool:
        """True in one live trainer of the job."""
        if self._state.global_zero is not None:
            return self._state.global_zero
        return joining.script is None or joining.script.handle.is_global_zero()

    @property
    def job(self) -> JobView:
        """What callbacks can know of the job, and ask of it."""
        return JobView(self._state)

    @property
    def _in_job(self) -> bool:
        iterator = self._iterator()
        return bool(iterator and (iterator.gi_running or iterator.gi_suspended))

    @property
    def _options(self) -> Options:
        return replace(self._checked, model=self.model, device=self.device)

    def _start(
        self,
        data: object,
        max_epochs: int | None,
        max_steps: int | None,
        validation_data: object,
        val_every_n_epochs: int,
        val_check_interval: int | None,
        callbacks: Callback | Iterable[Callback] | None,
        ckpt_path: str | os.PathLike[str] | None,
    ) -> tuple[Fit, Generator[Any, None, None]]:
        if self.optimizer is None:
            raise ShoalError("Training needs an optimizer. Pass one to the Trainer.")
        options = self._options
        streams = isinstance(data, Stream)
        if streams and needs_rehearsal(self.model):
            raise ShoalError(
                "A Stream may have no file yet to give the model's lazy tensors their shapes. Run "
                "one batch through the model first."
            )
        source = StreamSource(data) if isinstance(data, Stream) else source_of(data, options.seed)
        limits = check_limits(data, max_epochs, max_steps, ckpt_path)
        val_every_n_epochs = whole_number("val_every_n_epochs", val_every_n_epochs, 1)
        val_every_n_steps = (
            0
            if val_check_interval is None
            else whole_number("val_check_interval, in steps,", val_check_interval, 1)
        )
        if val_every_n_steps and validation_data is None:
            raise ShoalError("val_check_interval needs data to validate on. Pass validation=.")
        validation = None if validation_data is None else Validation(validation_data, options)
        if unfinished := self._iterator():
            unfinished.close()
        optimizers = Optimizers(self.optimizer)
        schedule = Schedule(self.scheduler, *self._scheduling, optimizers)
        hooks = HookRunner(
            options, Callbacks(callbacks, self, self._module_hooks), schedule, validation, streams
        )
        limits.MergeFrom(
            master_pb2.Limits(agenda=hooks.agenda(val_every_n_epochs, val_every_n_steps))
        )
        self._fit, self._state = Fit(options, limits, source, optimizers, hooks), hooks.state
        batches = self._fit.batches()
        # Weak, so that leaving the `for` loop closes the generator at once.
        self._iterator = weakref.ref(batches)
        joining.open_loops.add(batches)
        return self._fit, batches

    def _with_batch(self, verb: str) -> BatchLoop | Rehearsal:
        iterator = self._iterator()
        if not self._fit or not iterator or not iterator.gi_suspended:
            raise ShoalError(
                f"trainer.{verb}() belongs inside `for batch in trainer.batches(...)`."
            )
        return self._fit.current


def _metric_name(name: str | bytes) -> str:
    """As a plain str, which is all that a header carries."""
    try:
        return (name if isinstance(name, bytes) else str.encode(name)).decode()
    except (TypeError, UnicodeError):
        raise ShoalError(f"log() needs text for a name, not {name!r}.") from None
