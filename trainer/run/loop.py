"""The batch loop: it acts on each of the session's events, and pushes each batch's gradients."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from shoal.data.plan import BatchId, Plan
from shoal.errors import ShoalError, StorageError
from shoal.job.folder import stage_folder
from shoal.lane.headers import Push
from shoal.process.logs import log
from shoal.process.signals import Termination
from shoal.proto.job_pb2 import Skip
from shoal.proto.master_pb2 import Call, NextReply
from shoal.trainer.batches.feed import Decoded, Feed
from shoal.trainer.batches.sources import Source
from shoal.trainer.batches.vetting import vet
from shoal.trainer.client.events import Connected, Planned, Update
from shoal.trainer.client.session import Session
from shoal.trainer.failures import (
    NOT_FINITE,
    RAISED,
    STORAGE,
    Failure,
    NonFiniteError,
    blamed,
    summary,
)
from shoal.trainer.hooks.runner import HookRunner
from shoal.trainer.model.local_replica import LocalReplica
from shoal.trainer.model.replica import Gradients, Replica
from shoal.trainer.options import Options
from shoal.trainer.run.cautions import Cautions
from shoal.trainer.run.progress import Progress
from shoal.trainer.run.rounds import Round


class BatchLoop:
    _feed: Feed
    _plan: Plan

    def __init__(
        self,
        options: Options,
        session: Session,
        source: Source,
        replica: Replica,
        hooks: HookRunner,
    ) -> None:
        self._options, self._session, self._source = options, session, source
        self._replica, self._hooks, self._state = replica, hooks, hooks.state
        self._cautions = Cautions(
            options.model, hooks.schedule, hooks.state, replica.tables.cautions()
        )
        self.progress: Progress | None = None
        self.batch: BatchId | None = None  # the last one begun
        self.failure: Failure | None = None  # the last one reported
        self.termination = Termination()
        self._in_hand: Decoded | None = None
        self._round: Round | None = None
        self._misused = self._lends = False
        self._grants_last_index = 0

    def batches(self) -> Iterator[Any]:
        """Yield each decoded batch to the code that runs the model, which then ends it here."""
        session, state = self._session, self._state
        for event in session.events():
            match event:
                case BatchId() if self._options.local_steps:
                    yield from self._run_round(event)
                case BatchId():
                    step, asked = session.step, (state.stop, state.save)
                    if decoded := self._begin_batch(event):
                        yield decoded.value
                        if session.void:
                            state.stop, state.save = asked
                        self._after_batch(step)
                case Update():
                    self._take(event)
                case NextReply():
                    self._hear(event)
                case Call():
                    self._answer(event)
                case Connected():
                    self._connect(event)
                case Planned():
                    self._open(event)

    def step_batch(self, loss: torch.Tensor | None = None) -> None:
        decoded, values = self._in_hand or self._refuse_again("step"), self._state.values or {}
        replica, options = self._replica, self._options
        replica.check_untouched()
        self._cautions.after_batch()
        if options.gradient_clip_val and not options.clips_steps:
            replica.clip(options.gradient_clip_val)
        try:
            gradients = replica.nothing if self._session.void else replica.collect(self._lends)
        except NonFiniteError as error:
            self._end_non_finite(decoded, error)
        else:
            if loss is not None:
                values.setdefault("train_loss", loss.item())
            push = Push(*decoded.id, decoded.records, gradients.present, values, b"", decoded.skips)
            push.weight = self._state.batch_weight if options.batch_weight else 0.0
            push.scores = self._hooks.progressive.of_batch()
            self._end_batch(decoded, push, gradients, loss)

    def skip_batch(self, reason: str) -> None:
        decoded = self._in_hand or self._refuse_again("skip")
        self._replica.check_untouched()
        push = self._empty_push(decoded, self._feed.skip(decoded.id, reason))
        self._end_batch(decoded, push, self._replica.nothing, None)

    def fail_batch(self, error: BaseException) -> None:
        """Report an exception from the user's code. The batch is tried again, up to a point."""
        assert self.batch
        failure = error if isinstance(error, Failure) else self._feed.blame(self.batch, error)
        self._report(failure, self.batch)

    def refuse_log(self) -> ShoalError:
        self._misused = True
        return ShoalError(
            "trainer.log() was called after the batch's step() or in on_train_batch_end, when the "
            "batch is over. Call it before: in step_fn, or in on_train_batch_start."
        )

    @property
    def interrupted(self) -> bool:
        """Whether the user's code is in the middle of a batch, or has just been refused."""
        return bool(self._in_hand) or self._misused

    def close(self) -> None:
        if self.progress:
            self.progress.close()
            self._feed.close()

    # One round of local steps.

    def _run_round(self, id: BatchId) -> Iterator[Any]:
        assert isinstance(self._replica, LocalReplica)
        self._replica.begin_round()
        self._round = Round(id, self._plan)
        for batch in self._round.batches:
            step = self._session.step
            if decoded := self._begin_batch(batch):
                yield decoded.value
                self._after_batch(step)
            if not self._round:  # a batch has failed, so all of them run again
                return

    def _add_to_round(self, push: Push) -> None:
        assert self._round and isinstance(self._replica, LocalReplica)
        replica, id = self._replica, self._round.id
        replica.clear()
        if not (whole := self._round.add(push)):
            self._hooks.after_push(self._session.step, None)
            return
        self._round = None
        try:
            gradients = replica.end_round(self._lends) if whole.records else replica.nothing
        except NonFiniteError:
            records = self._feed.catalog.name(self._plan.batch_records(id))
            raise ShoalError(
                f"The local steps on {records} have made a weight or its optimizer state not finite. "
                "The job's weights are unharmed. Lower the learning rate, or clip the gradients."
            ) from None
        whole.present = gradients.present
        self._push(whole, gradients)

    # One batch.

    def _begin_batch(self, batch: BatchId) -> Decoded | None:
        """None if there is nothing to run: the batch has failed, or has no good record or weight."""
        self.batch, hooks, stopwatch = batch, self._hooks, self._session.stopwatch
        try:
            hooks.move_to(batch.epoch, self._session.step)
            if batch.index // self._plan.local_steps == self._grants_last_index:
                self._session.tell_schedule(hooks.schedule.packed())
            stopwatch.computed()
            decoded = self._feed.get(batch)
            stopwatch.decoded()
            if decoded.skips and self._state.streams:
                self._cautions.of_bad_record(self._feed.catalog, decoded.skips[0])
            self._state.batch_weight = self._options.weight_of(decoded)
            if self._state.batch_weight:
                self._replica.begin_batch()
                hooks.start_batch(decoded, self._plan)
                self._in_hand = decoded
                return decoded
            skips = [self._feed.skip(batch, "its weight is 0")] if decoded.records else []
            self._push(self._empty_push(decoded, *skips), self._replica.nothing)
        except StorageError as error:
            self._report(Failure(str(error), error, STORAGE), batch)
        except ShoalError:
            raise
        except Exception as error:
            self.fail_batch(error)
        return None

    def _end_batch(
        self, decoded: Decoded, push: Push, gradients: Gradients, loss: torch.Tensor | None
    ) -> None:
        self._in_hand = self._state.values = None
        hooks = self._hooks
        try:
            if self._session.void:
                self._replica.clear()
            elif not hooks.ends_batches:
                self._push(push, gradients)
            elif self._plan.sync:  # the hook comes first, so that what it asks is part of this step
                self._state.step += 1
                self._state.means = self._state.means or push.metrics
                hooks.end_batch(decoded, loss, self._plan)
                self._replica.check_untouched()
                self._push(push, gradients)
            else:
                self._push(push, gradients)
                hooks.end_batch(decoded, loss, self._plan)
        except Failure as failure:
            self._report(failure, decoded.id)

    def _end_non_finite(self, decoded: Decoded, error: NonFiniteError) -> None:
        confirmed = self._session.confirm_non_finite(decoded.id)
        if confirmed and self._options.skip_nonfinite:
            self.skip_batch(str(error))
            return
        finding = f"In the batch of {self._feed.name(decoded.id)}, {error}."
        if confirmed:
            raise ShoalError(
                f"{finding} The weights are unharmed. Check those records and the learning rate, or "
                "pass skip_nonfinite=True to the Trainer."
            ) from None
        self._report(Failure(finding, ShoalError(finding), NOT_FINITE), decoded.id)

    def _push(self, push: Push, gradients: Gradients) -> None:
        if self._round:
            self._add_to_round(push)
            return
        session, hooks, options = self._session, self._hooks, self._options
        self._replica.clear()
        self.termination.deferred = True
        try:
            hooks.add_requests(push, session.step)
            if options.clips_steps:
                push.clip = options.gradient_clip_val
            elif options.local_steps:
                push.options = b""  # the shards only take a mean
            elif options.scale_by_staleness:
                push.computed_at = session.step
            update = session.push(push, gradients.rows, gradients.lent, hooks.logged)
            if update:
                self._take(update)
            self._replica.after_push(connected=update is not None)
            hooks.after_push(session.step, update)
        finally:
            self.termination.resume()

    def _after_batch(self, step: int) -> None:
        if self._in_hand:
            raise ShoalError(
                "The loop went on to the next batch without calling trainer.step(). Give each "
                "batch one step() or, to leave it out, one skip()."
            )
        if self._replica.audited:  # otherwise the next step() will see any change
            self._replica.end()
        self._hooks.schedule.check_unchanged()
        session, state = self._session, self._state
        if session.step != step or not self._plan.sync:
            # What the user's code has asked for since the push.
            stop = self._hooks.stops_after(session.step - 1)
            if (stop or state.save) and (update := session.request(stop=stop, save=state.save)):
                self._take(update)
                state.save = False

    def _empty_push(self, decoded: Decoded, *skips: Skip) -> Push:
        return Push(*decoded.id, 0, self._replica.nothing.present, skips=skips + decoded.skips)

    def _refuse_again(self, verb: str) -> NoReturn:
        self._misused = True
        raise ShoalError(
            f"trainer.{verb}() was called twice for one batch. Give each batch one step() or "
            "one skip(); to sum the gradients of several, use mode='sync' with batches_per_step. "
            "For a GAN, give the Trainer both optimizers, and call backward(inputs=...) for each "
            "loss with its own network's parameters before the one step()."
        )

    # The other events.

    def _open(self, planned: Planned) -> None:
        (plan, catalog, job_dir), folder = planned, self._options.dir
        if folder and folder != job_dir and not self.progress:
            log.warning("the job's folder is %r, not the script's %r", str(job_dir), str(folder))
        self.close()
        self._session.wait_out(lambda: self._source.open(catalog, job_dir))
        self._plan, self._feed = plan, Feed(self._source, plan, catalog, self._options.device)
        self.progress = Progress(
            plan, catalog.segment.number, lines=not self._hooks.callbacks.log_interval
        )
        self._state.job_dir, self._state.dir = job_dir, stage_folder(job_dir, self._session.stage)
        self._state.plan = plan

    def _connect(self, connected: Connected) -> None:
        self._replica.bind(connected.memory)
        self._replica.tables.link(self._session.look_up)
        self._hooks.enter_generation(self._session.job_id, connected.generation)
        # In sync mode on_train_batch_end runs before the push, and could change a lent gradient.
        self._lends = connected.lends and not (self._plan.sync and self._hooks.ends_batches)

    def _take(self, update: Update) -> None:
        self._replica.take_weights(update.changed)
        self._state.means = update.means

    def _hear(self, reply: NextReply) -> None:
        try:
            self._hooks.hear(reply)
            if reply.HasField("draft"):
                with blamed("decode"):
                    self._session.tell_verdicts(vet(self._source, reply.draft, self._state.job_dir))
        except Failure as failure:
            self._report(failure, None)
        if reply.HasField("frozen"):
            self._session.wait_out(
                lambda: self._replica.take_frozen(reply.frozen, self._state.job_dir)
            )
        if reply.HasField("grant"):
            self._feed.expect(reply.grant)
            self._grants_last_index = reply.grant.stop - 1
        if reply.global_zero:
            self._cautions.as_global_zero()
        if reply.global_zero and self.progress:
            self.progress.show(reply.step, reply.total_steps, self._state.means.get("train_loss"))

    def _answer(self, call: Call) -> None:
        hooks = self._hooks
        try:
            with blamed("Validation"):
                self._replica.begin_call(audited=hooks.runs_users_hook(call))
                answer = hooks.job_hooks.answer(call)
                self._replica.end()
                hooks.schedule.check_unchanged()
        except Failure as failure:
            self._report(failure, None)
        else:
            self._replica.clear()
            self._session.answer(call, answer)

    def _report(self, failure: Failure, batch: BatchId | None) -> None:
        self._in_hand = self._state.values = self._round = None
        self._replica.clear()
        if self._session.void:
            return
        repeated = self.failure and self.failure.headline == failure.headline
        if failure.kind == RAISED and not repeated:
            log.info("a batch raised %s; it is tried again", summary(failure.error))
        self.failure = failure
        self._session.fail(batch, failure.report, failure.kind)
