"""A stage: one `fit` or `batches` of a job, from joining it to the final weights."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.weights import Weights
from shoal.errors import DismissedError, JobFailedError, ShoalError
from shoal.job.run import Run
from shoal.job.spec import check_same
from shoal.process import forks
from shoal.process.allocator import keep_freed_memory
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import JoinRequest, Limits
from shoal.trainer.batches.seeds import generators_restored
from shoal.trainer.batches.sources import Source
from shoal.trainer.client.ending import final_checkpoint
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.client.session import Session
from shoal.trainer.failures import Failure, kind_of
from shoal.trainer.hooks.runner import HookRunner
from shoal.trainer.model.optimizers import Optimizers
from shoal.trainer.model.replica import Replica
from shoal.trainer.model.tensors import embedding_names
from shoal.trainer.options import Options
from shoal.trainer.result import Result, result_of
from shoal.trainer.run import joining
from shoal.trainer.run.loop import BatchLoop


class Stage:
    loop: BatchLoop  # once it has begun
    _session: Session

    def __init__(
        self,
        options: Options,
        limits: Limits,
        source: Source,
        optimizers: Optimizers,
        hooks: HookRunner,
    ) -> None:
        self._options, self._source, self._optimizers = options, source, optimizers
        self._hooks, self._state = hooks, hooks.state
        self._replica = Replica(options.model, optimizers)
        spec = job_pb2.Spec(
            data=source.described,
            tensors=self._replica.tensors,
            groups=optimizers.groups,
            batches_per_step=options.batches_per_step,
            seed=options.seed,
            averaging=options.averaging,
            compression=options.compression if options.batches_per_step else "",
            tables=self._replica.tables.described,
        )
        limits.MergeFrom(
            Limits(max_staleness=options.max_staleness, max_bad_records=source.max_bad_records)
        )
        self._join = JoinRequest(
            spec=spec, limits=limits, embeddings=embedding_names(options.model)
        )
        self.result: Result | None = None
        self.checkpoint: Path | None = None  # the final one
        self._forked = False

    def batches(self) -> Generator[Any, None, None]:
        with ExitStack() as cleanup:
            handle = cleanup.enter_context(joining.join_job(self._options.dir))
            self._enter(handle, cleanup)
            try:
                yield from self.loop.batches()
            except GeneratorExit:
                if not self._forked:
                    self._leave_early(handle)
                return
            except BaseException as error:
                if not self._forked:
                    self._leave_with(error)
                raise
            self._finish(handle)

    def _enter(self, handle: JobHandle, cleanup: ExitStack) -> None:
        keep_freed_memory(1 << 30)
        options, threads, spec = self._options, handle.settings.threads, self._join.spec
        if spec.batches_per_step:
            threads = spec.threads = threads or 1  # bits depend on it
        if threads:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        self._session = Session(
            handle, self._join, self._replica.write_initial, options.compression
        )
        self.loop = BatchLoop(options, self._session, self._source, self._replica, self._hooks)
        cleanup.enter_context(generators_restored(options.device))
        cleanup.enter_context(self._optimizers.guarded())
        cleanup.enter_context(self.loop.termination)
        for close in (self._release, self._hooks.close, self._session.close, self.loop.close):
            cleanup.callback(close)
        cleanup.enter_context(forks.in_children(lambda: self._disown(cleanup)))
        self._replica.clear()

    def _disown(self, cleanup: ExitStack) -> object:
        """In a forked child, which may leave the loop but must not leave the job."""
        self._forked = True
        self.loop.termination.__exit__()
        return cleanup.pop_all(), self._session.disown()

    def _release(self) -> None:
        self._replica.release()
        self._replica.tables.release(trained=self._state.step > 0)

    def _leave_with(self, error: BaseException) -> None:
        batch, dismissed = self.loop.batch, isinstance(error, DismissedError)
        if isinstance(error, ShoalError) and batch and not dismissed:
            self._session.fail(batch, str(error), kind_of(error))
        self._session.leave()

    def _leave_early(self, handle: JobHandle) -> None:
        """The user's loop ended by `break` or an exception; a generator cannot tell which."""
        session, batch = self._session, self.loop.batch
        if self._state.save and not self.loop.interrupted:
            session.request(stop=False, save=True)
        session.leave()
        if self.loop.termination.requested:
            return
        if not self.loop.interrupted:
            if handle.launcher:
                session.stop()
                self._finish(handle)
            return
        if handle.launcher:
            log.warning(
                "the loop was left in the middle of a batch, so the job is saved but not finished; "
                "a `break` after step() finishes it"
            )

        def report_crash(error: BaseException) -> None:
            if isinstance(error, ShoalError):
                session.fail(batch, str(error), kind_of(error))
            else:
                self.loop.fail_batch(error)
            session.leave()
            session.close()

        if joining.script:
            joining.script.report_crash = report_crash

    def _load(self, checkpoint: Path, handle: JobHandle) -> job_pb2.Manifest:
        manifest = read_manifest(checkpoint)
        check_same(manifest.spec, self._join.spec)
        # Only a script that runs its own jobs can start another, which goes on from this state.
        self._replica.load(Weights(checkpoint, manifest), optimizer_state=bool(handle.launcher))
        return manifest

    def _finish(self, handle: JobHandle) -> None:
        job, membership = self._session.end, handle.membership
        found_ended = Run(membership).awaited
        assert job
        self._session.close()
        self._release()
        zero = handle.is_oldest() if found_ended else job.global_zero == membership.id
        self._state.global_zero = zero
        membership.announce_leaving()
        if job.state == job_pb2.Job.FAILED:
            if (failure := self.loop.failure) and job.reason.startswith(failure.headline):
                cause = None if isinstance(failure.error, ShoalError) else failure.error
                raise JobFailedError(failure.headline) from cause
            raise JobFailedError(job.reason)
        checkpoint = final_checkpoint(job)
        manifest = self._session.wait_out(lambda: self._load(checkpoint, handle))
        result = result_of(job, manifest)
        try:
            self._hooks.finish(job, manifest)
        except Failure as failure:
            raise JobFailedError(failure.headline) from failure.error
        self.result, self.checkpoint = result, checkpoint
        if zero:
            if self.loop.progress:
                self.loop.progress.finish(result.steps, result.metrics.get("train_loss"))
                self.loop.progress.close()
            if result.skipped:
                log.warning("%d skips are listed in skipped.jsonl", len(result.skipped))
            already = "had already finished" if found_ended else "finished"
            log.info("the job %s at step %d: %s", already, result.steps, result.model_path)
