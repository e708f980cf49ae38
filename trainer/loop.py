"""One job as a trainer lives it: the batch in hand, and the way to the job's end."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.weights import Weights
from shoal.cluster import lifeline
from shoal.cluster.rows import Rows
from shoal.cluster.spec import check_same
from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.errors import JobFailedError, ShoalError
from shoal.proto import job_pb2, master_pb2, pserver_pb2
from shoal.trainer.allocator import keep_freed_memory
from shoal.trainer.ending import final_checkpoint
from shoal.trainer.failures import Failure, NonFiniteError, blamed, summary
from shoal.trainer.feed import Decoded, Feed
from shoal.trainer.follower import Follower
from shoal.trainer.optimizers import Optimizers
from shoal.trainer.progress import Progress
from shoal.trainer.recipe import Recipe
from shoal.trainer.replica import Replica
from shoal.trainer.result import Result, result_of
from shoal.trainer.seat import Seat, take_seat
from shoal.trainer.seeds import generators_restored
from shoal.trainer.session import Session
from shoal.trainer.sources import Source
from shoal.trainer.termination import Termination

log = logging.getLogger("shoal")

_NO_BATCH = BatchId(0, 0, 0)


class Loop:
    _session: Session
    _feed: Feed
    _plan: Plan

    def __init__(
        self,
        join: master_pb2.JoinRequest,
        recipe: Recipe,
        replica: Replica,
        optimizers: Optimizers,
        source: Source,
        follower: Follower,
        folder: Path | None,
    ) -> None:
        self._join, self._recipe, self._folder = join, recipe, folder
        self._replica, self._optimizers, self._source = replica, optimizers, source
        self._follower, self._state = follower, follower.state
        self._cleanup = ExitStack()
        self._progress: Progress | None = None
        self._batch = _NO_BATCH
        self._in_hand: Decoded | None = None
        self._failure: Failure | None = None  # the last one reported
        self._termination = Termination()
        self._misused = False
        self._void = False  # a lookup has failed, so what is computed here counts for nothing
        self.result: Result | None = None
        self.checkpoint: Path | None = None  # the final one

    def batches(self) -> Generator[Any, None, None]:
        with self._cleanup as cleanup:
            seat = cleanup.enter_context(take_seat(self._folder))
            self._enter(seat, cleanup)
            try:
                yield from self._batches()
            except GeneratorExit:
                self._leave_early(seat)
                return
            except BaseException as error:
                if isinstance(error, ShoalError) and self._batch is not _NO_BATCH:
                    self._session.fail(self._batch, str(error), final=True)
                self._session.leave()
                raise
            self._finish(seat)

    def step_batch(self, loss: torch.Tensor | None = None) -> None:
        decoded, values = self._checked_batch("step"), self._state.values or {}
        if self._recipe.gradient_clip_val:
            self._replica.clip(self._recipe.gradient_clip_val)
        try:
            present, rows = (self._replica.nothing, []) if self._void else self._replica.collect()
        except NonFiniteError as error:
            if not self._recipe.skip_nonfinite:
                raise ShoalError(
                    f"In the batch of {self._feed.name(self._batch)}, {error}. The weights are "
                    "unharmed. Check those records and the learning rate, or pass "
                    "skip_nonfinite=True to the Trainer."
                ) from None
            self.skip_batch(str(error))
        else:
            if loss is not None:
                values["train_loss"] = loss.item()
            push = self._new_push(decoded, decoded.records, present, values)
            self._end_batch(decoded, push, loss, rows)

    def skip_batch(self, reason: str) -> None:
        decoded = self._checked_batch("skip")
        skip = job_pb2.Skip(batch=self._batch.message(), reason=reason)
        skipped = decoded._replace(skips=[skip, *decoded.skips])
        self._end_batch(decoded, self._new_push(skipped, 0, self._replica.nothing, {}), None)

    def refuse_log(self) -> ShoalError:
        self._misused = True
        return ShoalError(
            "trainer.log() was called after the batch's step() or in on_train_batch_end, when the "
            "batch is over. Call it before: in step_fn, or in on_train_batch_start."
        )

    def fail_batch(self, error: BaseException) -> None:
        """Report an exception from the user's code. The batch is tried again, up to a point."""
        failure = error if isinstance(error, Failure) else self._feed.blame(self._batch, error)
        self._report(failure, self._batch)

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
        self._progress = Progress(plan, lines=not self._follower.callbacks.logger)
        self._state.dir, self._state.epoch_steps = job_dir, plan.epoch_steps
        self._cleanup.callback(self._feed.close)
        self._cleanup.callback(self._progress.close)

    def on_memory(self, memory: memoryview) -> None:
        self._replica.bind(memory)
        self._replica.tables.link(self._look_up)
        self._void = False

    def on_weights(self, changed: Sequence[bytes]) -> None:
        self._replica.take_weights(changed)
        self._state.means = self._session.means

    def on_reply(self, reply: master_pb2.NextReply) -> None:
        try:
            self._follower.hear(reply, self._session)
        except Failure as failure:
            self._report(failure, None)
        if reply.HasField("grant"):
            self._feed.expect(reply.grant)
        if reply.global_zero and self._progress and reply.total_steps:
            self._progress.show(reply.step, reply.total_steps, self._state.means.get("train_loss"))

    def on_call(self, call: master_pb2.Call) -> master_pb2.Answer | None:
        try:
            with blamed("Validation"):
                self._replica.begin(audited=self._follower.runs_users_hook(call))
                answer = self._follower.job_hooks.answer(call)
                self._replica.check_untouched()
                self._end_users_code()
        except Failure as failure:
            self._report(failure, None)
            return None
        self._replica.clear()
        return answer

    def _enter(self, seat: Seat, cleanup: ExitStack) -> None:
        keep_freed_memory()
        threads, spec = seat.settings.threads, self._join.spec
        if spec.batches_per_step:
            threads = spec.threads = threads or 1  # bits depend on it
        if threads:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        cleanup.enter_context(generators_restored(self._recipe.device))
        cleanup.enter_context(self._optimizers.guarded())
        cleanup.enter_context(self._termination)
        cleanup.callback(self._release)
        cleanup.callback(self._follower.close)
        self._session = Session(
            seat.membership,
            seat.settings.transport,
            self._join,
            self,
            access=seat.access,
            compression=self._recipe.compression,
            check=seat.check,
            launched=seat.own_job or lifeline.held(),
        )
        cleanup.callback(self._session.close)
        self._replica.clear()

    def _release(self) -> None:
        self._replica.release()
        self._replica.tables.release(trained=self._state.step > 0)

    def _look_up(self, rows: Rows) -> bool:
        self._void = not self._session.look_up(rows)
        if (
            self._void and self._state.in_call
        ):  # a batch goes on, since it may be in the user's loop
            raise ShoalError("The shards were lost. This hook or validation will be run again.")
        return not self._void

    def _batches(self) -> Iterator[Any]:
        session, follower, stopwatch = self._session, self._follower, self._session.stopwatch
        for batch in session.batches():
            self._batch, step = batch, session.step
            asked = self._state.stop, self._state.save
            try:
                follower.move_to(batch.epoch, step)
                stopwatch.compute += stopwatch.lap()
                decoded = self._feed.get(batch)
                stopwatch.data += stopwatch.lap()
                if decoded.records:
                    self._replica.begin()
                    self._state.values = {}
                    follower.start_batch(decoded.value, batch, self._plan)
            except ShoalError:
                raise
            except Exception as error:
                self.fail_batch(error)
                continue
            if not decoded.records:
                self._push(self._new_push(decoded, 0, self._replica.nothing, {}))
                continue
            self._in_hand = decoded
            yield decoded.value
            if self._void:
                self._state.stop, self._state.save = asked
            if self._in_hand:
                raise ShoalError(
                    "The loop went on to the next batch without calling trainer.step(). Give each "
                    "batch one step() or, to leave it out, one skip()."
                )
            self._end_users_code()
            if session.step != step or not self._plan.sync:
                follower.request(session)

    def _end_users_code(self) -> None:
        self._optimizers.check_unchanged()
        self._follower.schedule.check_untouched()
        self._replica.end()

    def _checked_batch(self, verb: str) -> Decoded:
        if not self._in_hand:
            self._misused = True
            raise ShoalError(
                f"trainer.{verb}() was called twice for one batch. Give each batch one step() or "
                "one skip(); to sum the gradients of several, use mode='sync' with batches_per_step."
            )
        self._replica.check_untouched()
        return self._in_hand

    def _new_push(
        self, decoded: Decoded, records: int, present: bytes, metrics: Mapping[str, float]
    ) -> pserver_pb2.Push:
        epoch, task, index = self._batch
        push = pserver_pb2.Push(
            epoch=epoch, task=task, index=index, records=records, present=present
        )
        if decoded.skips:
            push.skips.extend(decoded.skips)
        for name, value in metrics.items():
            push.metrics[name] = value
        return push

    def _end_batch(
        self,
        decoded: Decoded,
        push: pserver_pb2.Push,
        loss: torch.Tensor | None,
        rows: Sequence[Rows] = (),
    ) -> None:
        self._in_hand = self._state.values = None
        if self._void:
            self._replica.clear()
            return
        try:
            # In sync mode the hook comes first, so that what it asks for is part of this step.
            if self._plan.sync:
                self._state.step += 1
                self._state.means = self._state.means or push.metrics
                if self._follower.end_batch(loss, decoded.value, self._batch, self._plan):
                    self._replica.check_untouched()
                self._push(push, rows)
            else:
                self._push(push, rows)
                self._follower.end_batch(loss, decoded.value, self._batch, self._plan)
        except Failure as failure:
            self._report(failure, self._batch)

    def _push(self, push: pserver_pb2.Push, rows: Sequence[Rows] = ()) -> None:
        self._replica.clear()
        self._termination.deferred = True
        self._follower.submit(push, rows, self._session)
        self._replica.after_push(connected=self._session.connected)
        self._termination.resume()

    def _report(self, failure: Failure, batch: BatchId | None) -> None:
        self._in_hand = self._state.values = None
        self._replica.clear()
        if self._void:
            return
        if not failure.final and (not self._failure or self._failure.headline != failure.headline):
            log.info("a batch raised %s; it is tried again", summary(failure.error))
        self._failure = failure
        self._session.fail(batch, failure.report, final=failure.final)

    def _leave_early(self, seat: Seat) -> None:
        """The user's loop ended by `break` or an exception; a generator cannot tell which."""
        session, batch = self._session, self._batch
        if self._state.save and not self._in_hand:
            session.request(stop=False, save=True)
        session.leave()
        if self._termination.requested:
            return
        if not self._in_hand and not self._misused:
            if seat.own_job:
                session.stop()
                self._finish(seat)
            return
        if seat.own_job:
            log.warning(
                "the loop was left in the middle of a batch, so the job is saved but not finished; "
                "a `break` after step() finishes it"
            )

        def report_crash(error: BaseException) -> None:
            if isinstance(error, ShoalError):
                session.fail(batch, str(error), final=True)
            else:
                self.fail_batch(error)
            session.leave()
            session.close()

        seat.report_crash = report_crash

    def _finish(self, seat: Seat) -> None:
        job, membership = self._session.end, seat.membership
        assert job
        self._session.close()
        self._release()
        zero = seat.is_oldest() if membership.found_ended else job.global_zero == membership.id
        self._state.global_zero = zero
        membership.announce_leaving()
        if job.state == job_pb2.Job.FAILED:
            if (failure := self._failure) and job.reason.startswith(failure.headline):
                cause = None if isinstance(failure.error, ShoalError) else failure.error
                raise JobFailedError(failure.headline) from cause
            raise JobFailedError(job.reason)
        manifest = read_manifest(checkpoint := final_checkpoint(job))
        check_same(manifest.spec, self._join.spec)
        # Only a script that runs its own jobs can start another, which goes on from this state.
        self._replica.load(Weights(checkpoint, manifest), optimizer_state=seat.own_job)
        result = result_of(job, manifest)
        try:
            self._follower.finish(job, manifest.ledger)
        except Failure as failure:
            raise JobFailedError(failure.headline) from failure.error
        self.result, self.checkpoint = result, checkpoint
        if zero:
            if self._progress:
                self._progress.finish(result.steps, result.metrics.get("train_loss"))
                self._progress.close()
            if result.skipped:
                log.warning("%d skips are listed in skipped.jsonl", len(result.skipped))
            already = "had already finished" if membership.found_ended else "finished"
            log.info("the job %s at step %d: %s", already, result.steps, result.model_path)
