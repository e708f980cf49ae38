"""Keeps one trainer's callbacks, schedule and log in step with the job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shoal.data.plan import BatchId, Plan
from shoal.job.agenda import SHOULD_STOP, hook_name
from shoal.job.means import means_of
from shoal.lane.headers import Push
from shoal.proto import job_pb2, master_pb2
from shoal.tensors.rows import Rows
from shoal.trainer.client.session import Session
from shoal.trainer.hooks.callbacks import Callbacks
from shoal.trainer.hooks.job_hooks import JobHooks
from shoal.trainer.hooks.state import State
from shoal.trainer.hooks.validation import Validation
from shoal.trainer.model.schedule import Schedule
from shoal.trainer.options import Recipe


class Follower:
    """Whatever here runs the user's code raises Failure if that raises."""

    def __init__(
        self,
        recipe: Recipe,
        callbacks: Callbacks,
        schedule: Schedule,
        validation: Validation | None,
    ) -> None:
        self.state = State(validates=validation is not None)
        self.callbacks, self.schedule, self._validation = callbacks, schedule, validation
        self.job_hooks = JobHooks(self.state, recipe, callbacks, schedule, validation)
        self.starts_batches = callbacks.has("on_train_batch_start")
        self.ends_batches = callbacks.has("on_train_batch_end")
        # The step at which should_stop was set. After a rollback the job stops there again.
        self.stop_from: int | None = None

    def agenda(self, val_every_n_epochs: int) -> master_pb2.Agenda | None:
        """None if the job needs no barriers for hooks."""
        validation = self._validation
        if not (self.callbacks.all or validation or self.schedule.monitor):
            return None
        return master_pb2.Agenda(
            every_n_steps=self.callbacks.every_n_steps,
            val_every_n_epochs=val_every_n_epochs if validation else 0,
            validation=validation.described if validation else None,
        )

    def hear(self, reply: master_pb2.NextReply, session: Session) -> None:
        state = self.state
        state.global_zero = reply.global_zero
        if not (reply.HasField("grant") or reply.HasField("call")):
            return
        if (generation := (session.job_id, session.shards.generation)) != state.generation:
            state.generation, state.logged = generation, 0
        if reply.HasField("hooks"):
            self._take_hooks(reply.hooks)
        hooks = state.hooks
        state.stopped = 0 < reply.total_steps <= hooks.stopped_short_of
        state.logged = max(state.logged, hooks.logged)
        session.shards.logged = state.logged if reply.global_zero and hooks.log_every else None

    def move_to(self, epoch: int, step: int) -> None:
        self.state.epoch, self.state.step = epoch, step
        self.schedule.move_to(epoch, step)

    def runs_users_hook(self, call: master_pb2.Call) -> bool:
        return not call.HasField("task") and self.callbacks.has_users(hook_name(call.hook))

    def start_batch(self, value: Any, batch: BatchId, plan: Plan) -> None:
        self.callbacks.call("on_train_batch_start", batch=value, batch_idx=plan.number(batch))

    def end_batch(self, loss: torch.Tensor | None, value: Any, batch: BatchId, plan: Plan) -> None:
        outputs = None if loss is None else {"loss": loss.detach()}
        number = plan.number(batch)
        self.callbacks.call("on_train_batch_end", outputs=outputs, batch=value, batch_idx=number)

    def submit(self, push: Push, rows: Sequence[Rows], session: Session) -> None:
        state, shards = self.state, session.shards
        push.options = self.schedule.options
        if state.stop or state.save:
            push.stop, push.save = self._stops_at(shards.step), state.save
        session.submit(push, rows)
        state.step, state.save = shards.step, state.save and not shards.lanes
        if shards.logged is not None and shards.windows:
            if logger := self.callbacks.logger:
                logger._write_windows(state, shards.windows)
            shards.logged = state.logged = shards.windows[-1].step

    def request(self, session: Session) -> None:
        """Pass on what the user's code has asked for since the batch's push."""
        state = self.state
        if not state.stop:
            self.stop_from = None
        step = session.shards.step
        stop = state.stop and self.stop_from is None and self._stops_at(step - 1)
        if stop or state.save:
            session.request(stop=stop, save=state.save)
            state.save = state.save and not session.shards.lanes

    def finish(self, job: job_pb2.Job, ledger: job_pb2.Ledger) -> None:
        state = self.state
        state.dir, state.means = Path(job.dir), means_of(ledger.metrics)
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

    def _stops_at(self, step: int) -> bool:
        if self.state.stop and self.stop_from is None:
            self.stop_from = step
        return self.state.stop and step >= (self.stop_from or 0)
