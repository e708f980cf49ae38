"""Keeps one trainer's callbacks, schedule and log in step with the job."""

import torch

from shoal.data.plan import Plan
from shoal.job.agenda import SHOULD_STOP, hook_name
from shoal.job.folder import stage_folder
from shoal.job.means import means_of
from shoal.lane.headers import Push
from shoal.proto import job_pb2, master_pb2
from shoal.trainer.batches.feed import Decoded
from shoal.trainer.client.events import Update
from shoal.trainer.hooks.callbacks import Callbacks
from shoal.trainer.hooks.job_hooks import JobHooks
from shoal.trainer.hooks.progressive import Progressive
from shoal.trainer.hooks.state import State
from shoal.trainer.hooks.validation import Validation
from shoal.trainer.optim.schedule import Schedule
from shoal.trainer.options import Options


class HookRunner:
    """Whatever here runs the user's code raises Failure if that raises."""

    def __init__(
        self,
        options: Options,
        callbacks: Callbacks,
        schedule: Schedule,
        validation: Validation | None,
        streams: bool,
    ) -> None:
        self.state = State(validates=validation is not None, streams=streams)
        self.progressive = Progressive(options.metrics, streams)
        self.callbacks, self.schedule, self._validation = callbacks, schedule, validation
        self.job_hooks = JobHooks(
            self.state, options, callbacks, schedule, validation, self.progressive
        )
        self._starts_batches = callbacks.has("on_train_batch_start")
        self.ends_batches = callbacks.has("on_train_batch_end")
        # The step at which should_stop was set. After a rollback the job stops there again.
        self._stop_from: int | None = None

    def agenda(self, val_every_n_epochs: int, val_every_n_steps: int) -> master_pb2.Agenda | None:
        """None if the job needs no barriers for hooks."""
        validation, self.state.val_every_n_steps = self._validation, val_every_n_steps
        if not (
            self.callbacks.all or validation or self.schedule.monitor or self.progressive.wanted
        ):
            return None
        return master_pb2.Agenda(
            every_n_steps=self.callbacks.step_intervals,
            val_every_n_epochs=val_every_n_epochs if validation else 0,
            val_every_n_steps=val_every_n_steps,
            validation=validation.described if validation else None,
        )

    def enter_generation(self, job_id: str, generation: int) -> None:
        if (job_id, generation) != self.state.generation:
            self.state.generation, self.state.logged = (job_id, generation), 0

    def hear(self, reply: master_pb2.NextReply) -> None:
        state = self.state
        state.global_zero = reply.global_zero
        self.schedule.hear(reply.schedule)
        if reply.HasField("hooks"):
            self._take_hooks(reply.hooks)
        if reply.HasField("grant") or reply.HasField("call"):
            state.stopped = reply.stopped
            state.logged = max(state.logged, state.hooks.logged)

    @property
    def logged(self) -> int | None:
        """The step of the log's last line, if this trainer is the one that writes them."""
        return self.state.logged if self.state.global_zero and self.callbacks.log_interval else None

    def move_to(self, epoch: int, step: int) -> None:
        self.state.epoch, self.state.step = epoch, step
        self.schedule.move_to(epoch, step)

    def runs_users_hook(self, call: master_pb2.Call) -> bool:
        return not call.HasField("task") and self.callbacks.has_users(hook_name(call.hook))

    def start_batch(self, batch: Decoded, plan: Plan) -> None:
        number = plan.local_number(batch.id)
        self.state.values, self.state.batch_number = {}, number
        self.progressive.begin_batch()
        if self._starts_batches:
            self.callbacks.call("on_train_batch_start", batch=batch.value, batch_idx=number)

    def end_batch(self, batch: Decoded, loss: torch.Tensor | None, plan: Plan) -> None:
        outputs, number = (
            None if loss is None else {"loss": loss.detach()},
            plan.local_number(batch.id),
        )
        self.callbacks.call(
            "on_train_batch_end", outputs=outputs, batch=batch.value, batch_idx=number
        )

    def add_requests(self, push: Push, step: int) -> None:
        """Add the schedule's options, and what the user's code has asked of the job."""
        state = self.state
        push.options, push.save = self.schedule.options, state.save
        if state.stop:
            self._stop_from = step if self._stop_from is None else self._stop_from
            push.stop = step >= self._stop_from

    def after_push(self, step: int, update: Update | None) -> None:
        self.state.step = step
        if update:
            self.state.save = False
            if update.windows:
                self.callbacks.write_log(self.state, update.windows)

    def stops_after(self, step: int) -> bool:
        """Whether should_stop has been set since the push of this step."""
        if not self.state.stop:
            self._stop_from = None
        elif self._stop_from is None:
            self._stop_from = step
            return True
        return False

    def finish(self, job: job_pb2.Job, manifest: job_pb2.Manifest) -> None:
        state, ledger = self.state, manifest.ledger
        self.schedule.hear(manifest.schedule)
        state.dir, state.means = stage_folder(job.dir, job.stage), means_of(ledger.metrics)
        state.stop, state.stopped = False, job.reason == SHOULD_STOP
        self._take_hooks(ledger.hooks)
        self.move_to(ledger.epoch, ledger.steps)

    def close(self) -> None:
        self.state.values = None
        if self._validation:
            self._validation.close()

    def _take_hooks(self, hooks: job_pb2.Hooks) -> None:
        self.state.hooks = hooks
        self.schedule.follow(hooks.plateau)
        self.callbacks.load(hooks.callbacks)
