"""One job as a trainer lives it: the batch in hand, and the way to the job's end."""

import itertools
import logging
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.parts import Parts
from shoal.cluster import lifeline
from shoal.cluster.spec import check_same
from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.errors import JobFailedError, ShoalError
from shoal.proto import job_pb2, master_pb2, pserver_pb2
from shoal.trainer.allocator import keep_freed_memory
from shoal.trainer.ending import final_checkpoint
from shoal.trainer.failures import summary, users_traceback
from shoal.trainer.feed import BadRecordError, Decoded, Feed
from shoal.trainer.optimizers import Optimizers
from shoal.trainer.progress import Progress
from shoal.trainer.replica import NonFiniteError, Replica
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

    def __init__(
        self,
        spec: job_pb2.Spec,
        limits: master_pb2.Limits,
        replica: Replica,
        optimizers: Optimizers,
        source: Source,
        folder: Path | None,
        skip_nonfinite: bool,
    ) -> None:
        self._spec, self._limits, self._folder = spec, limits, folder
        self._replica, self._optimizers, self._source = replica, optimizers, source
        self._skip_nonfinite = skip_nonfinite
        self._cleanup = ExitStack()
        self._progress: Progress | None = None
        self._batch = _NO_BATCH
        self._in_hand: Decoded | None = None
        self._error: tuple[str, BaseException] | None = None  # the last one reported
        self._termination = Termination()
        self._misused = self._audited = False
        self.metrics: dict[str, float] = {}  # of the batch in hand
        self.epoch = self.step = 0
        self.global_zero: bool | None = None
        self.result: Result | None = None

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

    def step_batch(self) -> None:
        decoded = self._checked_batch("step")
        try:
            present = self._replica.collect()
        except NonFiniteError as error:
            if not self._skip_nonfinite:
                raise ShoalError(
                    f"In the batch of {self._feed.name(self._batch)}, {error}. The weights are "
                    "unharmed. Check those records and the learning rate, or pass "
                    "skip_nonfinite=True to the Trainer."
                ) from None
            self.skip_batch(str(error))
        else:
            self._push(decoded, decoded.records, present, self.metrics)

    def skip_batch(self, reason: str) -> None:
        decoded = self._checked_batch("skip")
        skip = job_pb2.Skip(batch=self._batch.message(), reason=reason)
        self._push(decoded._replace(skips=[skip, *decoded.skips]), 0, self._replica.nothing, {})

    def log_value(self, name: str, value: float) -> None:
        if not self._in_hand:
            self._misused = True
            raise ShoalError("trainer.log() was called after the batch's step(). Call it before.")
        self.metrics[name] = value

    def fail_batch(self, error: BaseException) -> None:
        """Report an exception from the user's code. The batch is tried again, up to a point."""
        if isinstance(error, BadRecordError) and error.__cause__:
            where, error = f"Decoding {error}", error.__cause__
            remedy = " Mend it" + (", or set max_bad_records." if self._spec.data.files else ".")
        else:
            where, remedy = f"The batch of {self._feed.name(self._batch)}", ""
        headline = f"{where} raised {summary(error).rstrip('.')}.{remedy}"
        if self._error is None or self._error[0] != headline:
            log.info("a batch raised %s; it is tried again", summary(error))
        self._error, self._in_hand = (headline, error), None
        self._replica.clear()
        self._session.fail(self._batch, f"{headline}\n{users_traceback(error)}", final=False)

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
        self._feed, self._progress = Feed(self._source, plan, catalog), Progress(plan)
        self._cleanup.callback(self._feed.close)
        self._cleanup.callback(self._progress.close)

    def on_memory(self, memory: memoryview) -> None:
        self._replica.bind(memory)

    def on_reply(self, reply: master_pb2.NextReply) -> None:
        self.global_zero = reply.global_zero
        if reply.HasField("grant"):
            self._feed.expect(reply.grant)
        if reply.global_zero and self._progress and reply.total_steps:
            self._progress.show(reply.step, reply.total_steps, self._session.loss)

    def _enter(self, seat: Seat, cleanup: ExitStack) -> None:
        keep_freed_memory()
        threads = seat.settings.threads
        if self._spec.batches_per_step:
            threads = self._spec.threads = threads or 1  # bits depend on it
        if threads:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        cleanup.enter_context(generators_restored())
        cleanup.enter_context(self._optimizers.guarded())
        cleanup.enter_context(self._termination)
        cleanup.callback(self._replica.release)
        self._session = Session(
            seat.membership,
            seat.settings.transport,
            self._spec,
            self._limits,
            self,
            check=seat.check,
            launched=seat.own_job or lifeline.held(),
        )
        cleanup.callback(self._session.close)
        self._replica.clear()

    def _batches(self) -> Iterator[Any]:
        session, count = self._session, itertools.count(1)
        for batch in session.batches():
            self._batch, self.epoch, self.step = batch, batch.epoch, session.step
            try:
                decoded = self._feed.get(batch)
            except ShoalError:
                raise
            except Exception as error:
                self.fail_batch(error)
                continue
            if not decoded.records:
                self._push(decoded, 0, self._replica.nothing, {})
                continue
            self._replica.begin_batch()
            # Reading all weights is too slow for every batch, but a loop does the same in each.
            self._audited = next(count).bit_count() == 1
            if self._audited:
                self._replica.mark(values=True)
            self._in_hand, self.metrics = decoded, {}
            yield decoded.value
            if self._in_hand:
                raise ShoalError(
                    "The loop went on to the next batch without calling trainer.step(). Give each "
                    "batch one step() or, to leave it out, one skip()."
                )
            self._optimizers.check_unchanged()
            if self._audited:
                self._replica.check_untouched()
                self._replica.mark()
                self._audited = False

    def _checked_batch(self, verb: str) -> Decoded:
        if not self._in_hand:
            self._misused = True
            raise ShoalError(
                f"trainer.{verb}() was called twice for one batch. Give each batch one step() or "
                "one skip(); to sum the gradients of several, use mode='sync' with batches_per_step."
            )
        self._replica.check_untouched()
        return self._in_hand

    def _push(
        self, decoded: Decoded, records: int, present: bytes, metrics: Mapping[str, float]
    ) -> None:
        epoch, task, index = self._batch
        push = pserver_pb2.Push(
            epoch=epoch, task=task, index=index, records=records, present=present
        )
        if decoded.skips:
            push.skips.extend(decoded.skips)
        for name, value in metrics.items():
            push.metrics[name] = value
        self._replica.clear()
        self._in_hand, self._termination.deferred = None, True
        self._session.submit(push)
        self.step = self._session.step
        if self._audited:
            # A shard that failed to answer may still be writing.
            self._replica.mark(values=self._session.connected)
        self._termination.resume()

    def _leave_early(self, seat: Seat) -> None:
        """The user's loop ended by `break` or an exception; a generator cannot tell which."""
        session, batch = self._session, self._batch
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
        self._replica.release()
        if membership.found_ended:
            self.global_zero = seat.is_oldest()
        else:
            self.global_zero = job.global_zero == membership.id
        membership.announce_leaving()
        if job.state == job_pb2.Job.FAILED:
            if self._error and job.reason.startswith(self._error[0]):
                raise JobFailedError(self._error[0]) from self._error[1]
            raise JobFailedError(job.reason)
        manifest = read_manifest(final_checkpoint(job))
        check_same(manifest.spec, self._spec)
        # Only a script that runs its own jobs can start another, which goes on from this state.
        parts = Parts(final_checkpoint(job), manifest)
        self._replica.load(parts, self._spec, optimizer_state=seat.own_job)
        result = self.result = result_of(job, manifest)
        self.epoch, self.step = result.epochs, result.steps
        if self.global_zero:
            if self._progress:
                self._progress.finish(result.steps, result.metrics.get("train_loss"))
                self._progress.close()
            if result.skipped:
                log.warning("%d skips are listed in skipped.jsonl", len(result.skipped))
            already = "had already finished" if membership.found_ended else "finished"
            log.info("the job %s at step %d: %s", already, result.steps, result.model_path)
