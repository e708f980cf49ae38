"""The batch or call that a trainer has in hand, from its grant to its push."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.errors import ShoalError
from shoal.lane.headers import Push, Reply
from shoal.lane.payload import Lent
from shoal.process.signals import Termination
from shoal.proto import job_pb2, master_pb2
from shoal.tensors.rows import Rows
from shoal.trainer.batches.feed import Decoded, Feed
from shoal.trainer.batches.sources import Source
from shoal.trainer.client.session import Session
from shoal.trainer.failures import Failure, NonFiniteError, blamed, summary
from shoal.trainer.hooks.runner import Follower
from shoal.trainer.model.optimizers import Optimizers
from shoal.trainer.model.replica import Replica
from shoal.trainer.options import Recipe
from shoal.trainer.run.progress import Progress

log = logging.getLogger("shoal")

NO_BATCH = BatchId(0, 0, 0)


class Runner:
    session: Session
    _feed: Feed
    _plan: Plan

    def __init__(
        self,
        recipe: Recipe,
        replica: Replica,
        optimizers: Optimizers,
        source: Source,
        follower: Follower,
        folder: Path | None,
    ) -> None:
        self._recipe, self._folder = recipe, folder
        self._replica, self._optimizers, self._source = replica, optimizers, source
        self._follower, self._state = follower, follower.state
        self.progress: Progress | None = None
        self.batch = NO_BATCH
        self.failure: Failure | None = None  # the last one reported
        self.termination = Termination()
        self._in_hand: Decoded | None = None
        self._misused = False
        self._void = False  # a lookup has failed, so what is computed here counts for nothing

    def step_batch(self, loss: torch.Tensor | None = None) -> None:
        decoded, values = self._in_hand or self._refuse_again("step"), self._state.values or {}
        self._replica.check_untouched()
        if self._recipe.gradient_clip_val:
            self._replica.clip(self._recipe.gradient_clip_val)
        try:
            present, rows = (self._replica.nothing, []) if self._void else self._replica.collect()
        except NonFiniteError as error:
            if not self._recipe.skip_nonfinite:
                raise ShoalError(
                    f"In the batch of {self._feed.name(self.batch)}, {error}. The weights are "
                    "unharmed. Check those records and the learning rate, or pass "
                    "skip_nonfinite=True to the Trainer."
                ) from None
            self.skip_batch(str(error))
        else:
            if loss is not None:
                values["train_loss"] = loss.item()
            epoch, task, index = self.batch
            push = Push(epoch, task, index, decoded.records, present, values, b"", decoded.skips)
            self._end_batch(decoded, push, loss, rows)

    def skip_batch(self, reason: str) -> None:
        decoded = self._in_hand or self._refuse_again("skip")
        self._replica.check_untouched()
        skip = job_pb2.Skip(batch=self.batch.message(), reason=reason)
        self._end_batch(decoded, self._empty_push(skip, *decoded.skips), None, ())

    def refuse_log(self) -> ShoalError:
        self._misused = True
        return ShoalError(
            "trainer.log() was called after the batch's step() or in on_train_batch_end, when the "
            "batch is over. Call it before: in step_fn, or in on_train_batch_start."
        )

    def fail_batch(self, error: BaseException) -> None:
        """Report an exception from the user's code. The batch is tried again, up to a point."""
        failure = error if isinstance(error, Failure) else self._feed.blame(self.batch, error)
        self._report(failure, self.batch)

    @property
    def interrupted(self) -> bool:
        """Whether the user's code is in the middle of a batch, or has just been refused."""
        return bool(self._in_hand) or self._misused

    def close(self) -> None:
        if self.progress:
            self.progress.close()
            self._feed.close()

    # What the session calls.

    def write_initial(self, folder: Path) -> job_pb2.Part:
        return self._replica.write_initial(folder)

    def on_plan(self, plan: Plan, joined: master_pb2.JoinReply, job_dir: Path) -> None:
        if self._folder and self._folder != job_dir:
            log.warning(
                "the job's folder is %r, not the script's %r", str(job_dir), str(self._folder)
            )
        catalog = Catalog(joined.files)
        self._source.open(catalog, job_dir)
        self._plan, self._feed = plan, Feed(self._source, plan, catalog, self._recipe.device)
        self.progress = Progress(plan, lines=not self._follower.callbacks.logger)
        self._state.dir, self._state.epoch_steps = job_dir, plan.epoch_steps

    def on_memory(self, memory: memoryview, lent: Lent | None) -> None:
        # In sync mode on_train_batch_end runs before the push, and could change a lent gradient.
        self._replica.bind(
            memory, None if self._plan.sync and self._follower.ends_batches else lent
        )
        self._replica.tables.link(self._look_up)
        self._void = False

    def on_weights(self, replies: Sequence[Reply]) -> None:
        self._replica.take_weights(replies)
        self._state.means = self.session.shards.means

    def on_reply(self, reply: master_pb2.NextReply) -> None:
        try:
            self._follower.hear(reply, self.session)
        except Failure as failure:
            self._report(failure, None)
        if reply.HasField("grant"):
            self._feed.expect(reply.grant)
        if reply.global_zero and self.progress and reply.total_steps:
            self.progress.show(reply.step, reply.total_steps, self._state.means.get("train_loss"))

    def on_call(self, call: master_pb2.Call) -> master_pb2.Answer | None:
        try:
            with blamed("Validation"):
                self._replica.begin_call(audited=self._follower.runs_users_hook(call))
                answer = self._follower.job_hooks.answer(call)
                self._replica.end()
                self._optimizers.check_unchanged()
                self._follower.schedule.check_untouched()
        except Failure as failure:
            self._report(failure, None)
            return None
        self._replica.clear()
        return answer

    def _look_up(self, rows: Rows) -> bool:
        self._void = not self.session.look_up(rows)
        # A batch goes on, since it may be in the user's loop.
        if self._void and self._state.in_call:
            raise ShoalError("The shards were lost. This hook or validation will be run again.")
        return not self._void

    def batches(self) -> Iterator[Any]:
        session, follower, stopwatch = self.session, self._follower, self.session.stopwatch
        state, schedule = self._state, follower.schedule
        for batch in session.batches():
            self.batch, step = batch, session.shards.step
            asked = state.stop, state.save
            try:
                follower.move_to(batch.epoch, step)
                stopwatch.computed()
                decoded = self._feed.get(batch)
                stopwatch.decoded()
                if decoded.records:
                    self._replica.begin_batch()
                    state.values = {}
                    if follower.starts_batches:
                        follower.start_batch(decoded.value, batch, self._plan)
            except ShoalError:
                raise
            except Exception as error:
                self.fail_batch(error)
                continue
            if not decoded.records:
                self._push(self._empty_push(*decoded.skips), ())
                continue
            self._in_hand = decoded
            yield decoded.value
            if self._void:
                state.stop, state.save = asked
            if self._in_hand:
                raise ShoalError(
                    "The loop went on to the next batch without calling trainer.step(). Give each "
                    "batch one step() or, to leave it out, one skip()."
                )
            if self._replica.audited:  # otherwise the next step() will see any change
                self._replica.end()
            self._optimizers.check_unchanged()
            schedule.check_untouched()
            asks = state.stop or state.save or follower.stop_from is not None
            if asks and (session.shards.step != step or not self._plan.sync):
                follower.request(session)

    def _refuse_again(self, verb: str) -> NoReturn:
        self._misused = True
        raise ShoalError(
            f"trainer.{verb}() was called twice for one batch. Give each batch one step() or "
            "one skip(); to sum the gradients of several, use mode='sync' with batches_per_step."
        )

    def _empty_push(self, *skips: job_pb2.Skip) -> Push:
        return Push(*self.batch, records=0, present=self._replica.nothing, skips=skips)

    def _end_batch(
        self, decoded: Decoded, push: Push, loss: torch.Tensor | None, rows: Sequence[Rows]
    ) -> None:
        self._in_hand = self._state.values = None
        if self._void:
            self._replica.clear()
        elif not self._follower.ends_batches:
            self._push(push, rows)
        else:
            try:
                # In sync mode the hook comes first, so that what it asks for is part of this step.
                if self._plan.sync:
                    self._state.step += 1
                    self._state.means = self._state.means or push.metrics
                    self._follower.end_batch(loss, decoded.value, self.batch, self._plan)
                    self._replica.check_untouched()
                    self._push(push, rows)
                else:
                    self._push(push, rows)
                    self._follower.end_batch(loss, decoded.value, self.batch, self._plan)
            except Failure as failure:
                self._report(failure, self.batch)

    def _push(self, push: Push, rows: Sequence[Rows]) -> None:
        self._replica.clear()
        self.termination.deferred = True
        self._follower.submit(push, rows, self.session)
        if self._replica.audited:
            self._replica.after_push(connected=self.session.shards.lanes is not None)
        self.termination.resume()

    def _report(self, failure: Failure, batch: BatchId | None) -> None:
        self._in_hand = self._state.values = None
        self._replica.clear()
        if self._void:
            return
        if not failure.final and (not self.failure or self.failure.headline != failure.headline):
            log.info("a batch raised %s; it is tried again", summary(failure.error))
        self.failure = failure
        self.session.fail(batch, failure.report, final=failure.final)
