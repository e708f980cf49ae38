"""One `fit` or `batches` of a job, from joining it to the final weights."""

from collections.abc import Generator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch

from shoal.checkpoint.fits import final_checkpoint, read_final
from shoal.checkpoint.listing import list_checkpoints
from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.weights import Weights
from shoal.cluster.view import STOPPED
from shoal.data.plan import BatchId
from shoal.errors import DismissedError, JobFailedError, ShoalError
from shoal.files import Location, location
from shoal.job.folder import stage_folder
from shoal.job.run import cut_short, outcome
from shoal.job.spec import check_same, same_stage
from shoal.process import forks, lifeline
from shoal.process.allocator import keep_freed_memory
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import JoinRequest, Limits
from shoal.trainer.batches.seeds import generators_restored
from shoal.trainer.batches.sources import Source
from shoal.trainer.client.fits import Fits
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.client.session import Session
from shoal.trainer.failures import Failure, kind_of
from shoal.trainer.hooks.runner import HookRunner
from shoal.trainer.model.replica import Replica
from shoal.trainer.model.tensors import embedding_names
from shoal.trainer.optim.optimizers import Optimizers
from shoal.trainer.options import Options
from shoal.trainer.result import Result, result_of
from shoal.trainer.run import joining
from shoal.trainer.run.loop import BatchLoop
from shoal.trainer.run.rehearsal import Rehearsal, needs_rehearsal


class _LastFit(NamedTuple):
    end: job_pb2.Job
    spec: job_pb2.Spec
    folder: Location | None
    left: object  # what tells the weights, optimizers and schedulers from others


_last_fits: WeakKeyDictionary[torch.nn.Module, _LastFit] = WeakKeyDictionary()


class Fit:
    loop: BatchLoop  # once it has begun
    current: BatchLoop | Rehearsal  # whose batch the user's code has
    _replica: Replica
    _session: Session
    _fits: Fits

    def __init__(
        self,
        options: Options,
        limits: Limits,
        source: Source,
        optimizers: Optimizers,
        hooks: HookRunner,
    ) -> None:
        self._options, self._source, self._optimizers = options, source, optimizers
        self._hooks, self._state, self.progressive = hooks, hooks.state, hooks.progressive
        spec = job_pb2.Spec(
            data=source.described,
            batches_per_step=options.batches_per_step,
            local_steps=options.local_steps,
            seed=options.seed,
            averaging=options.averaging,
            compression=options.compression if options.batches_per_step else "",
        )
        limits.MergeFrom(
            Limits(max_staleness=options.max_staleness, max_bad_records=source.max_bad_records)
        )
        self._join = JoinRequest(
            spec=spec,
            limits=limits,
            embeddings=embedding_names(options.model),
            in_script=joining.script is not None,
        )
        self.result: Result | None = None
        self._forked = False

    @property
    def checkpoint(self) -> Location | None:
        """The final one."""
        return final_checkpoint(self._session.end) if self.result and self._session.end else None

    def batches(self) -> Generator[Any, None, None]:
        if needs_rehearsal(self._options.model):
            self.current = Rehearsal(self._options, self._source, self._state)
            yield from self.current.batches()
        self._describe_model()
        with ExitStack() as cleanup:
            cleanup.callback(self._source.close)
            handle, self._fits = cleanup.enter_context(joining.join_job(self._options.dir))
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

    def _describe_model(self) -> None:
        options, spec = self._options, self._join.spec
        self._replica = options.replica(self._optimizers)
        spec.tensors.extend(self._replica.tensors)
        spec.tables.extend(self._replica.tables.described)
        spec.groups.extend(self._optimizers.groups)

    def _write_initial(self, handle: JobHandle, folder: Location) -> job_pb2.Manifest:
        membership = handle.membership
        membership.wait_for(lambda: membership.view.job.dir)
        frozen = self._replica.frozen.store(location(membership.view.job.dir))
        part, rows = self._replica.write_initial(folder), self._replica.tables.write_initial(folder)
        return job_pb2.Manifest(parts=[part], rows=rows, frozen=frozen)

    def _enter(self, handle: JobHandle, cleanup: ExitStack) -> None:
        keep_freed_memory(1 << 30)
        options, threads, spec = self._options, handle.settings.threads, self._join.spec
        if spec.batches_per_step:
            threads = spec.threads = threads or 1  # bits depend on it
        if threads:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if not self._source.take_sample() and spec.batches_per_step:
            log.warning(
                "the dataset gives other items from the same seed, as with a random generator of its "
                "own, so the model will depend on faults and on the trainers; draw from the global "
                "generator of torch, numpy or random, which is seeded for each batch"
            )
        spec.data.sample = self._source.described.sample
        self._number(handle)
        if not self._join.limits.origin:
            self._warn_of_surprises()
        offers = handle.launcher.offers if handle.launcher else lifeline.offers()
        if offers and not options.local_steps:
            self._optimizers.offer_classes(offers)
        self._session = Session(
            handle,
            self._join,
            partial(self._write_initial, handle),
            options.compression,
            self._fits.last,
        )
        self.current = self.loop = BatchLoop(
            options, self._session, self._source, self._replica, self._hooks
        )
        cleanup.enter_context(generators_restored(options.device))
        cleanup.enter_context(self._optimizers.guarded())
        cleanup.enter_context(self.loop.termination)
        for close in (self._release, self._hooks.close, self._session.close, self.loop.close):
            cleanup.callback(close)
        cleanup.enter_context(forks.in_children(lambda: self._disown(cleanup)))
        self._replica.clear()

    def _number(self, handle: JobHandle) -> None:
        """Find this fit's place among the script's."""
        join, folder = self._join, self._options.dir
        # A script that names no folder means its fit to start from the model as it is.
        self._fits.number(join, folder, afresh=not folder and not self._follows_last())
        join.global_zero = handle.told_zero
        if joining.script:
            joining.script.unfinished = join
        job_dir = handle.launcher and handle.settings.dir

        def begun() -> bool:
            folder = job_dir and stage_folder(job_dir, join.stage)
            return not folder or (folder.exists() and bool(list_checkpoints(folder)))

        self._hooks.schedule.begin(
            (job_dir, join.stage), resumes=bool(join.limits.origin), begun=begun
        )
        del join.spec.groups[:]
        join.spec.groups.extend(self._optimizers.groups)

    def _warn_of_surprises(self) -> None:
        join, last = self._join, _last_fits.get(self._options.model)
        if self._fits.last and self._fits.last.stage == join.stage:
            if not self._follows_last():
                log.warning(
                    "this fit has other weights, optimizers or schedulers than the last one left, "
                    "but it has the same folder and spec, so it goes on from that one's checkpoint; "
                    "to start afresh, give its Trainer another dir= or seed="
                )
        elif not (self._fits.last or self._options.dir) and self._repeats(last):
            log.warning(
                "with no dir=, this fit is a new job that starts from the model's weights, and its "
                "limits count from 0; with one, or under `shoal run`, they would be totals"
            )

    def _repeats(self, last: _LastFit | None) -> bool:
        alike = last and not last.folder and same_stage(last.spec, self._join.spec)
        return bool(last and alike and last.left == self._identity())

    def _follows_last(self) -> bool:
        last = _last_fits.get(self._options.model)
        return bool(last and last.end is self._fits.last and last.left == self._identity())

    def _identity(self) -> object:
        objects = *self._optimizers.all, *self._hooks.schedule.all
        return self._replica.checksums(), list(map(ref, objects))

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
        if joining.script:
            joining.script.left = joining.LeftFit(
                self.loop.interrupted, partial(self._report, batch)
            )
        elif self.loop.interrupted:
            log.warning(
                "the loop was left in the middle of a batch, so the job is saved but not finished; "
                "a `break` after step() finishes it"
            )
        else:
            session.stop()
            self._finish(handle, by_break=True)

    def _report(self, batch: BatchId | None, error: BaseException) -> None:
        if isinstance(error, ShoalError):
            self._session.fail(batch, str(error), kind_of(error))
        else:
            self.loop.fail_batch(error)
        self._session.leave()
        self._session.close()

    def _load(self, checkpoint: Location) -> job_pb2.Manifest:
        manifest = read_manifest(checkpoint)
        check_same(manifest.spec, self._join.spec)
        self._replica.load(Weights(checkpoint, manifest))
        return manifest

    def _finish(self, handle: JobHandle, *, by_break: bool = False) -> None:
        session, job, membership = self._session, self._session.end, handle.membership
        assert job
        session.close()
        self._release()
        vacant = session.replayed or not job.global_zero
        zero = job.global_zero == membership.id or (vacant and handle.is_global_zero())
        self._state.global_zero = zero
        failed = job.state == job_pb2.Job.FAILED
        stopped = job.reason == STOPPED and not (by_break or session.replayed)
        if self._join.in_script and not (failed or stopped):
            membership.announce_fits(job.fit + 1)
        else:
            membership.announce_leaving()
        if failed:
            if (failure := self.loop.failure) and job.reason.startswith(failure.headline):
                cause = None if isinstance(failure.error, ShoalError) else failure.error
                raise JobFailedError(failure.headline) from cause
            raise JobFailedError(job.reason)
        manifest = session.wait_out(lambda: read_final(job, self._load))
        try:
            self._hooks.finish(job, manifest)
        except Failure as failure:
            raise JobFailedError(failure.headline) from failure.error
        self.result = session.wait_out(lambda: result_of(job, manifest))
        self._count(job, stopped=stopped)
        if zero:
            self._announce(job, self.result)

    def _count(self, end: job_pb2.Job, *, stopped: bool) -> None:
        options, join = self._options, self._join
        self._fits.count(join, options.dir, end, stopped=stopped)
        _last_fits[options.model] = _LastFit(end, join.spec, options.dir, self._identity())
        if joining.script:
            joining.script.unfinished = None

    def _announce(self, end: job_pb2.Job, result: Result) -> None:
        if self.loop.progress:
            self.loop.progress.finish(result.steps, result.metrics.get("train_loss"))
            self.loop.progress.close()
        if result.skipped:
            log.warning("%d skips are listed in skipped.jsonl", len(result.skipped))
        subject = f"stage {end.stage + 1}" if end.stage else "the job"
        how = (
            "had already finished"
            if self._session.replayed and not cut_short(end)
            else outcome(end)
        )
        log.info("%s %s at step %d: %s", subject, how, result.steps, result.model_path)
