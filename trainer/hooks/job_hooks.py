"""Answers the master's calls at a barrier: job hooks, and tasks of validation."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import nn

from shoal.checkpoint import kept
from shoal.data.permutation import derive
from shoal.errors import ShoalError
from shoal.job.agenda import (
    MOST_RESULT_BYTES,
    SAVED,
    TOO_MANY_RESULT_BYTES,
    VALIDATION_HOOKS,
    hook_name,
    kept_name,
)
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Answer, Call, Validated
from shoal.trainer.batches.seeds import seed_all
from shoal.trainer.hooks.callbacks import Callbacks
from shoal.trainer.hooks.job_view import JobView
from shoal.trainer.hooks.progressive import Progressive
from shoal.trainer.hooks.state import State
from shoal.trainer.hooks.validation import Validation, evaluating
from shoal.trainer.optim.schedule import Schedule
from shoal.trainer.options import Options

_OUTSIDE_EPOCH = (job_pb2.FIT_START, job_pb2.TRAIN_EPOCH_START, job_pb2.FIT_END)
_HOOK_SEEDS = 3  # the plan's own seeds take 0 to 2


class JobHooks:
    def __init__(
        self,
        state: State,
        options: Options,
        callbacks: Callbacks,
        schedule: Schedule,
        validation: Validation | None,
        progressive: Progressive,
    ) -> None:
        self._state, self._options, self._callbacks = state, options, callbacks
        self._schedule, self._validation, self._progressive = schedule, validation, progressive

    def answer(self, call: Call) -> Answer:
        """The model must have the call's weights. Raises Failure or ShoalError."""
        state = self._state
        outside = call.hook in _OUTSIDE_EPOCH
        assert state.plan
        state.epoch = state.plan.place(call.step)[0] if outside else state.hooks.epoch
        state.step, state.epoch_seconds = call.step, call.ledger.seconds
        self._schedule.move_to(state.epoch, state.step)
        state.averaged = call.hook in VALIDATION_HOOKS
        mode = evaluating(self._options.model) if state.averaged else nullcontext()
        before = _switches(self._options.model)
        with mode, self._own_requests():
            answer = self._run_task(call.task) if call.HasField("task") else self._run_hook(call)
        if call.hook != job_pb2.FIT_END and _switches(self._options.model) != before:
            raise ShoalError(
                f"{hook_name(call.hook)} changed requires_grad or left a module in another mode, but "
                "it runs in only one trainer. Put that back, or set it in on_train_batch_start."
            )
        return answer

    def _run_task(self, task: int) -> Answer:
        state, validation = self._state, self._validation
        assert validation
        validation.open(state.job_dir, state.step)
        on_batch_end = partial(self._callbacks.call, "on_validation_batch_end")
        result = validation.run_task(task, state, on_batch_end)
        result.stop, result.save = state.stop, state.save
        if result.ByteSize() > MOST_RESULT_BYTES:
            raise ShoalError(TOO_MANY_RESULT_BYTES)
        return Answer(result=result.SerializeToString())

    def _run_hook(self, call: Call) -> Answer:
        state, callbacks, hooks = self._state, self._callbacks, job_pb2.Hooks()
        hooks.CopyFrom(state.hooks)
        del hooks.keep[:], hooks.drop[:]
        # What the hook decides counts only once the master has taken it in.
        settled, state.hooks = state.hooks, hooks
        try:
            self._prepare(call, hooks)
            state.in_job_hook = True
            seed_all(derive(self._options.seed, _HOOK_SEEDS, call.hook, call.step))
            with state.collecting(shown=True) as values:
                if call.hook == job_pb2.STEP_END:
                    callbacks.end_step(call.step)
                else:
                    callbacks.call(hook_name(call.hook))
                if call.hook == job_pb2.TRAIN_EPOCH_END:
                    self._note_plateau(hooks)
        finally:
            state.hooks, state.in_job_hook = settled, False
        _set_metrics(hooks, values, call.step)
        if state.save:
            hooks.keep.append(kept_name(SAVED, call.step))
        hooks.drop[:] = sorted(name for name in set(hooks.drop) if not callbacks.keeps(name))
        hooks.callbacks = callbacks.save()
        return Answer(hooks=hooks, stop=state.stop)

    def _prepare(self, call: Call, hooks: job_pb2.Hooks) -> None:
        state, validation = self._state, self._validation
        hooks.log_every = self._callbacks.log_interval
        if call.hook != job_pb2.STEP_END:  # so the epoch's last window is whole, however short
            self._callbacks.write_log(state, call.ledger.windows)
            hooks.logged = call.step
        if call.hook == job_pb2.FIT_START and hooks.best not in kept.steps(state.dir):
            hooks.best = ""  # it is in another job's folder, or the user has deleted it
        if call.hook == job_pb2.TRAIN_EPOCH_END:
            for name in filter(self._progressive.reports, list(hooks.metrics)):
                del hooks.metrics[name], hooks.metric_steps[name]  # this segment may have none
            _set_metrics(hooks, self._progressive.merge(call.ledger.scores), call.step)
        # At the start too, so that bad data is found before an epoch has been spent.
        if validation and call.hook in (job_pb2.FIT_START, *VALIDATION_HOOKS):
            hooks.validation_tasks = validation.open(state.job_dir, state.step)
        if validation and call.hook == job_pb2.VALIDATION_END:
            results = [Validated.FromString(result) for result in call.results]
            _set_metrics(hooks, validation.merge(results), call.step)
            hooks.validated = call.step
            state.stop = any(result.stop for result in results)
            state.save = any(result.save for result in results)

    def _note_plateau(self, hooks: job_pb2.Hooks) -> None:
        job, monitor = JobView(self._state), self._schedule.monitor
        value = job.new_metric(monitor, "scheduler_monitor") if monitor else None
        if value is not None and not job.epoch_cut_short:
            hooks.plateau[self._state.epoch] = value

    @contextmanager
    def _own_requests(self) -> Iterator[None]:
        """What a call asks for travels with its answer, and is rolled back with it."""
        state = self._state
        earlier, (state.stop, state.save) = (state.stop, state.save), (False, False)
        state.in_call = True
        try:
            yield
        finally:
            state.stop, state.save = earlier
            state.in_call = state.averaged = False


def _set_metrics(hooks: job_pb2.Hooks, values: dict[str, float], step: int) -> None:
    hooks.metrics.update(values)
    hooks.metric_steps.update(dict.fromkeys(values, step))


def _switches(model: nn.Module) -> list[bool]:
    return [*(p.requires_grad for p in model.parameters()), *(m.training for m in model.modules())]
