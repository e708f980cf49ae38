"""All that a shard holds in one generation, and how a step changes it."""

import os
import time
import traceback
from collections.abc import Sequence
from itertools import chain

from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.parts import Parts
from shoal.data.plan import Plan, current_plan
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.lane.headers import Push
from shoal.process.exits import CRASHED
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.pserver.dense.average import Average
from shoal.pserver.dense.blocks import Blocks, WeightBuffer
from shoal.pserver.dense.classes import class_optimizers
from shoal.pserver.dense.sparse import SparseUpdates
from shoal.pserver.journal import Journal
from shoal.pserver.ledger import Ledger
from shoal.pserver.norms import norm_terms
from shoal.pserver.optim.kernels import Mask
from shoal.pserver.optim.options import PackedOptions, as_applied, rate_share
from shoal.pserver.refusal import RefusedError
from shoal.pserver.snapshot import Snapshot
from shoal.pserver.staging import Staging
from shoal.pserver.tables.tables import Tables
from shoal.tensors.rows import Rows
from shoal.update_rules.allowed import Allowed
from shoal.update_rules.registry import StepOptions
from shoal.update_rules.rule import Floats, Options


class ShardState:
    def __init__(
        self, checkpoint: Location, slot: int, slots: int, max_memory: int, allowed: Allowed
    ) -> None:
        manifest = read_manifest(checkpoint)
        spec, parts = as_applied(manifest.spec), Parts(checkpoint, manifest)
        self.slot, self.slots = slot, slots
        self._spec, self._segment = spec, manifest.ledger.hooks.segment.number
        self._plan = plan = current_plan(spec, manifest.plan, manifest.ledger.hooks)
        self._options = PackedOptions(spec.groups)
        self.blocks = Blocks(spec, slot, slots)
        self.blocks.load(parts)
        self._classes = class_optimizers(spec, self.blocks, parts, allowed)
        self._tensors = len(spec.tensors)
        # A sampler's batches may be of any size.
        self._most_records = 2**31 if spec.data.sampler else plan.batch_size
        self.sparse = SparseUpdates(spec, self.blocks)
        self.tables = Tables(spec, slot, slots, max_memory)
        self.tables.load(parts, manifest)
        self._average: Average | None = None
        if spec.HasField("averaging"):
            self._average = Average(manifest, parts, self.blocks)
        self.ledger = Ledger(plan, manifest.ledger)
        self.journal = Journal(plan, manifest.ledger, time.monotonic(), first_shard=not slot)
        batches = plan.batches_of(self.ledger.steps)
        self.staging = Staging(self.blocks, batches) if plan.sync else None
        self.norm: float | None = None  # of the last step, if that was clipped
        # Of the staged step, once it is complete and they have been worked out.
        self._rows: list[Rows] | None = None
        self._terms: bytes | None = None

    def fits(self, push: Push, rows: Sequence[Rows]) -> bool:
        """Kernels check no bounds, so nothing may reach them that does not."""
        if rows and (
            len({(r.table, r.number) for r in rows}) < len(rows)
            or not all((self.tables if r.table else self.sparse).fits(r) for r in rows)
        ):
            return False
        return (
            0 <= push.records <= self._most_records
            and len(push.present) == self._tensors
            and (not push.options or self._options.fits(push.options))
        )

    def apply_push(
        self, push: Push, gradients: Floats, rows: Sequence[Rows], buffer: WeightBuffer
    ) -> None:
        blocks, present, step = self.blocks, push.present, self.ledger.steps
        share = 1.0 if push.computed_at is None else rate_share(step - push.computed_at, step)
        options = self._options.with_share(push.options, share)
        self._update(blocks.mask(present), gradients, rows, 1.0, options, buffer)
        if blocks.has_buffers and (buffers := blocks.buffer_changes(present, gradients)):
            blocks.merge_buffers([(push.records, buffers)])
        self._end_step((push,))

    def norm_terms(self) -> bytes:
        """Of the staged step, which must be complete."""
        staging = self.staging
        assert staging
        if self._terms is None:
            self._terms = norm_terms(self.blocks, staging.begun, staging.total, self._staged_rows())
        return self._terms

    def apply_staged(self, buffer: WeightBuffer, norm: float | None) -> None:
        """A step that is clipped needs the `norm` of its summed gradient."""
        staging = self.staging
        assert staging
        arrived = staging.arrived()
        if pushes := [batch.push for batch in arrived if batch.push.records]:
            divisor = float(sum(push.weight or push.records for push in pushes))
            if staging.clip and norm is not None:  # as clip_grad_norm_
                divisor *= max(1.0, (norm / divisor + 1e-6) / staging.clip)
            rows, options = self._staged_rows(), self._options.of(pushes[0].options)
            self._update(staging.begun, staging.total, rows, divisor, options, buffer)
            self.blocks.merge_buffers([(batch.push.records, batch.buffers) for batch in arrived])
        self._end_step([batch.push for batch in arrived])
        self.norm, self._rows, self._terms = norm if staging.clip else None, None, None
        staging.begin(self._plan.batches_of(self.ledger.steps))

    def seal(self, hooks: job_pb2.Hooks) -> None:
        if (segment := hooks.segment).number > self._segment:
            sizes = segment.plan
            if sizes.first_step != self.ledger.steps or min(sizes.records, sizes.task_batches) < 1:
                raise RefusedError(f"segment {segment.number} is not the next")
            self._plan, self._segment = Plan(self._spec, sizes), segment.number
            self.ledger.follow(self._plan)
            self.journal.follow(self._plan)
            if self.staging:
                self.staging.begin(self._plan.batches_of(self.ledger.steps))
        self.journal.seal(hooks, time.monotonic())

    def refresh(self, buffer: WeightBuffer, averaged: bool) -> tuple[bytes, Sequence[Rows]]:
        """Bring a lane up to date: the mask of the tensors sent whole, and the rows of others."""
        rows: Sequence[Rows] = ()
        if averaged and self._average:
            self.blocks.substitute(buffer, self._average.values())
        elif not self.blocks.is_current(buffer):  # a push's update has sent its own
            rows = self.sparse.refresh(buffer)
            self.blocks.refresh(buffer)
        return buffer.take_sent(), rows

    def stored_ledger(self) -> job_pb2.Ledger:
        """With the journal and the average's counts, as the master and checkpoints have it."""
        stored = self.ledger.message()
        stored.MergeFrom(self.journal.message())
        if self._average:
            stored.averaged.CopyFrom(self._average.counts)
        return stored

    def snapshot(self, folder: Location, last: Sequence[job_pb2.RowFile]) -> Snapshot:
        states = (optimizer.runs() for optimizer in self._classes)
        average = self._average.runs if self._average else ()
        dense, tables = chain(self.blocks.runs(), *states, self.tables.runs(), average), self.tables
        return Snapshot(folder, self.slot, dense, tables.chain.snapshot(last), tables.sizes())

    def _staged_rows(self) -> list[Rows]:
        """Where other batches have a dense gradient for the same tensor, rows are added to that."""
        staging = self.staging
        assert staging
        if self._rows is None:
            self._rows = []
            for gradient in staging.summed_rows():
                if not gradient.table and staging.begun[gradient.number]:
                    self.sparse.add_to(staging.total, gradient)
                else:
                    self._rows.append(gradient)
        return self._rows

    def _update(
        self,
        present: Mask,
        gradients: Floats,
        rows: Sequence[Rows],
        divisor: float,
        step_options: StepOptions,
        buffer: WeightBuffer,
    ) -> None:
        options, arguments = step_options
        self.blocks.update(present, gradients, divisor, options, buffer)
        if rows:
            self._update_rows(rows, divisor, options)
        for optimizer in self._classes:
            try:
                optimizer.update(present, gradients, divisor, arguments, self.ledger.steps)
            except Exception as error:  # the user's own code
                self.ledger.broken = self.ledger.broken or (
                    f"{optimizer.name} raised at step {self.ledger.steps + 1}, on a shard. The job "
                    f"keeps its last checkpoint.\n{''.join(traceback.format_exception(error))}"
                )

    def _update_rows(self, rows: Sequence[Rows], divisor: float, options: Options) -> None:
        try:
            self.tables.update([gradient for gradient in rows if gradient.table], divisor, options)
            for gradient in rows:
                if not gradient.table:
                    self.sparse.update(gradient, divisor, options)
        except ShoalError as error:
            self.ledger.broken = self.ledger.broken or f"{error} The job keeps its last checkpoint."
        except Exception:
            # Rows take memory, which may run out. Half a step can be neither kept nor undone.
            log.exception("cannot apply a step, and exits")
            os._exit(CRASHED)

    def _end_step(self, pushes: Sequence[Push]) -> None:
        ledger = self.ledger
        ledger.add_step(pushes)
        self.journal.add_step(pushes, ledger.steps, ledger.records, time.monotonic())
        if self._average:
            self._average.add_step(ledger.steps, self._plan.epoch_steps)
