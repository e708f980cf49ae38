"""A validation set, cut into tasks that any trainer can run, and the metrics of all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from shoal.data.plan import BatchId
from shoal.data.sizes import NoRecordsError
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.job.means import add_to_means, means_of
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Grant, Validated
from shoal.trainer.batches.feed import Feed
from shoal.trainer.batches.seeds import generators_restored
from shoal.trainer.batches.sources import source_of
from shoal.trainer.failures import Failure
from shoal.trainer.hooks.state import State
from shoal.trainer.options import Options


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


class Validation:
    """Run its tasks, and merge them, inside `evaluating`."""

    def __init__(self, data: object, options: Options) -> None:
        options.objective.require("Validation")
        self._source, self._options = source_of(data, options.seed), options
        self.described = self._source.described
        self.described.shuffle = False
        self._feed: Feed | None = None

    def open(self, job_dir: Location, step: int = 0) -> int:
        """Index the data, unless that has been done, and return the number of tasks."""
        if not self._feed:
            options = self._options
            try:
                self._feed = Feed.outside_job(
                    self._source, options.seed, options.device, job_dir, read_before=step > 0
                )
            except NoRecordsError as error:
                raise ShoalError(f"Cannot validate. {error}") from None
        return self._feed.plan.tasks

    def run_task(self, task: int, state: State, on_batch_end: Callable[..., None]) -> Validated:
        """Raises Failure for an exception in the user's code."""
        feed, result = self._feed, Validated()
        assert feed
        feed.expect(Grant(tasks=[task], upcoming=range(task + 1, min(task + 2, feed.plan.tasks))))
        self._options.metrics.reset()
        for batch in (BatchId(0, task, index) for index in range(feed.plan.size(task))):
            try:
                self._run_batch(feed, batch, state, on_batch_end, result)
            except (ShoalError, Failure):
                raise
            except Exception as error:
                raise feed.blame(batch, error, "validation batch") from None
        result.states = self._options.metrics.pack()
        result.logged_metrics.update(self._options.metrics.logged)
        return result

    def merge(self, results: Sequence[Validated]) -> dict[str, float]:
        total = Validated()
        for result in results:
            total.skips.extend(result.skips)
            total.logged_metrics.update(result.logged_metrics)
            for name, mean in result.means.items():
                total.means[name].sum += mean.sum
                total.means[name].weight += mean.weight
        self._check_skips(total.skips)
        if not any(result.batches for result in results):
            raise ShoalError("Every validation batch was skipped. Check decode and step_fn.")
        computed = self._options.metrics.merge(
            [result.states for result in results], total.logged_metrics
        )
        return means_of(total.means) | self._prefixed(computed)

    def close(self) -> None:
        if self._feed:
            self._feed.close()

    def _run_batch(
        self,
        feed: Feed,
        batch: BatchId,
        state: State,
        on_batch_end: Callable[..., None],
        result: Validated,
    ) -> None:
        options, decoded = self._options, feed.get(batch)
        result.skips.extend(decoded.skips)
        if not (weight := options.weight_of(decoded)):
            return
        state.batch_number, state.batch_weight = feed.plan.number(batch), weight
        with state.collecting(validating=True) as values:
            with options.metrics.watching_loss():
                outputs, for_metrics = options.objective.evaluate(options.model, decoded.value)
            if outputs is None:
                return
            options.metrics.update(for_metrics)
            on_batch_end(outputs=outputs, batch=decoded.value, batch_idx=state.batch_number)
        values |= {name: output.item() for name, output in outputs.items()}
        add_to_means(result.means, self._prefixed(values), weight)
        result.batches += 1

    def _prefixed(self, values: dict[str, float]) -> dict[str, float]:
        prefix = self._options.objective.prefix
        return {prefix + name.removeprefix(prefix): value for name, value in values.items()}

    def _check_skips(self, skips: Sequence[job_pb2.Skip]) -> None:
        if not (skips and self._feed):
            return
        names = self._feed.catalog.name(np.array([skip.record for skip in skips]))
        if len(skips) > (most := self._source.max_bad_records):
            raise ShoalError(
                f"The validation set has more than max_bad_records={most} bad records: {names}. The "
                f"first: {skips[0].reason}. Mend them, or raise max_bad_records."
            )
        log.warning("validation leaves out what cannot be decoded: %s", names)


def validate_here(data: object, options: Options, state: State) -> dict[str, float]:
    """Run every task in this process."""
    with (
        closing(Validation(data, options)) as validation,
        TemporaryDirectory() as scratch,
        generators_restored(options.device),
        evaluating(options.model),
    ):
        tasks = range(validation.open(Path(scratch)))
        try:
            return validation.merge(
                [validation.run_task(t, state, lambda **_: None) for t in tasks]
            )
        except Failure as failure:
            error = failure.error
            error.add_note(failure.headline)
    raise error
