"""One job as a trainer lives it, from taking a seat to the final weights."""

import logging
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.weights import Weights
from shoal.errors import JobFailedError, ShoalError
from shoal.job.spec import check_same
from shoal.process import lifeline
from shoal.process.allocator import keep_freed_memory
from shoal.proto import job_pb2, master_pb2
from shoal.trainer.batches.seeds import generators_restored
from shoal.trainer.batches.sources import Source
from shoal.trainer.client.ending import final_checkpoint
from shoal.trainer.client.session import Session
from shoal.trainer.failures import Failure
from shoal.trainer.hooks.runner import Follower
from shoal.trainer.model.optimizers import Optimizers
from shoal.trainer.model.replica import Replica
from shoal.trainer.options import Recipe
from shoal.trainer.result import Result, result_of
from shoal.trainer.run.handle import Seat, take_seat
from shoal.trainer.run.loop import NO_BATCH, Runner

log = logging.getLogger("shoal")


class Loop:
    _session: Session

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
        self._replica, self._optimizers = replica, optimizers
        self._follower, self._state = follower, follower.state
        self.runner = Runner(recipe, replica, optimizers, source, follower, folder)
        self.result: Result | None = None
        self.checkpoint: Path | None = None  # the final one

    def batches(self) -> Generator[Any, None, None]:
        with ExitStack() as cleanup:
            seat = cleanup.enter_context(take_seat(self._folder))
            self._enter(seat, cleanup)
            try:
                yield from self.runner.batches()
            except GeneratorExit:
                self._leave_early(seat)
                return
            except BaseException as error:
                if isinstance(error, ShoalError) and self.runner.batch is not NO_BATCH:
                    self._session.fail(self.runner.batch, str(error), final=True)
                self._session.leave()
                raise
            self._finish(seat)

    def _enter(self, seat: Seat, cleanup: ExitStack) -> None:
        keep_freed_memory(1 << 30)
        threads, spec = seat.settings.threads, self._join.spec
        if spec.batches_per_step:
            threads = spec.threads = threads or 1  # bits depend on it
        if threads:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        cleanup.enter_context(generators_restored(self._recipe.device))
        cleanup.enter_context(self._optimizers.guarded())
        cleanup.enter_context(self.runner.termination)
        cleanup.callback(self._release)
        cleanup.callback(self._follower.close)
        self._session = self.runner.session = Session(
            seat.membership,
            seat.settings.transport,
            self._join,
            self.runner,
            seat.access,
            compression=self._recipe.compression,
            check=seat.check,
            launched=seat.own_job or lifeline.held(),
        )
        cleanup.callback(self._session.close)
        cleanup.callback(self.runner.close)
        self._replica.clear()

    def _release(self) -> None:
        self._replica.release()
        self._replica.tables.release(trained=self._state.step > 0)

    def _leave_early(self, seat: Seat) -> None:
        """The user's loop ended by `break` or an exception; a generator cannot tell which."""
        session, batch = self._session, self.runner.batch
        if self._state.save and not self.runner.interrupted:
            session.request(stop=False, save=True)
        session.leave()
        if self.runner.termination.requested:
            return
        if not self.runner.interrupted:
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
                self.runner.fail_batch(error)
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
            if (failure := self.runner.failure) and job.reason.startswith(failure.headline):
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
            if self.runner.progress:
                self.runner.progress.finish(result.steps, result.metrics.get("train_loss"))
                self.runner.progress.close()
            if result.skipped:
                log.warning("%d skips are listed in skipped.jsonl", len(result.skipped))
            already = "had already finished" if membership.found_ended else "finished"
            log.info("the job %s at step %d: %s", already, result.steps, result.model_path)
