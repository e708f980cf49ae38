"""`Trainer.predict`: a model's outputs for each record of a dataset, as Parquet."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import nn

from shoal.checkpoint.tables.fields import IDS
from shoal.cluster.store.interface import StoreError
from shoal.cluster.view import PREDICTED_KEY
from shoal.data.plan import BatchId, ceil_div
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.process.logs import log
from shoal.proto.master_pb2 import Grant
from shoal.trainer.arrays import checksum
from shoal.trainer.batches.feed import Feed
from shoal.trainer.batches.seeds import generators_restored
from shoal.trainer.batches.sources import Source, source_of
from shoal.trainer.hooks.validation import evaluating
from shoal.trainer.model.tensors import named_tables
from shoal.trainer.options import Options
from shoal.trainer.run import joining
from shoal.trainer.serving.output import Output

PredictFn = Callable[[Any, Any], Mapping[str, Any]]
RECORD = "record"
_MOST_PARTS = 1024
_SAMPLED_ROWS = 1000  # of each of a table's files


def predict(
    data: object,
    folder: Location,
    predict_fn: PredictFn | None,
    options: Options,
    job_dir: Location | None,
) -> None:
    """Trainers share the index of the data in `job_dir`, if they have one."""
    source = source_of(data, options.seed)
    if source.described.sampler:
        raise ShoalError(
            "predict takes each item once, in order. Leave out the DataLoader's sampler."
        )
    source.described.shuffle = source.described.drop_last = False
    with ExitStack() as cleanup:
        cleanup.enter_context(generators_restored(options.device))
        cleanup.enter_context(evaluating(options.model))
        index = job_dir or Path(cleanup.enter_context(TemporaryDirectory()))
        source.take_sample()
        feed = Feed.outside_job(source, options.seed, options.device, index)
        cleanup.callback(feed.close)
        _Prediction(source, feed, options.model, predict_fn or _model_output).write(folder)


class _Prediction:
    def __init__(self, source: Source, feed: Feed, model: nn.Module, predict_fn: PredictFn) -> None:
        self._source, self._feed, self._model, self._predict_fn = source, feed, model, predict_fn
        self._bad: set[int] = set()

    def write(self, folder: Location) -> None:
        every = range(self._feed.plan.tasks)
        each = ceil_div(len(every), _MOST_PARTS)
        first = next((table for task in every for table in self._batches(task)), None)
        if first is None:
            raise ShoalError("No record of the data can be decoded. Check decode.")
        output = Output(folder, ceil_div(len(every), each))
        output.open(self._identity(), first)
        for part in output.to_write():
            with output.writing(part, first.schema) as writer:
                for task in every[part * each :][:each]:
                    if tables := [_like(first, table) for table in self._batches(task)]:
                        writer.write_table(pa.concat_tables(tables))
            _tell_launcher()
        output.finish()
        _tell_launcher()

    def _batches(self, task: int) -> Iterator[pa.Table]:
        feed, size = self._feed, self._feed.plan.batch_size
        feed.expect(Grant(tasks=[task]))
        numbers = feed.plan.task_records(0, task)
        for batch in (BatchId(0, task, index) for index in range(feed.plan.size(task))):
            try:
                decoded = feed.get(batch)
                columns = self._predict_fn(self._model, decoded.value) if decoded.records else None
            except ShoalError:
                raise
            except Exception as error:
                failure = feed.blame(batch, error)
                raise ShoalError(failure.headline) from failure.error
            for skip in decoded.skips:
                self._leave_out(skip.record, skip.reason)
            if decoded.records:
                own = numbers[batch.index * size :][:size]
                yield _as_table(columns, np.setdiff1d(own, [skip.record for skip in decoded.skips]))

    def _leave_out(self, record: int, reason: str) -> None:
        if record not in self._bad:
            self._bad.add(record)
            name = self._feed.catalog.name(np.array([record]))
            if len(self._bad) > (most := self._source.max_bad_records):
                raise ShoalError(
                    f"The data has more than max_bad_records={most} bad records. One is {name}: "
                    f"{reason}. Mend them, or raise max_bad_records."
                )
            log.warning("predict leaves out %s: %s", name, reason)

    def _identity(self) -> str:
        """Of the data, its parts and the weights. A table is known by its age and some of its ids."""
        data, tables = self._source.described, named_tables(self._model)
        facts: list[object] = [(f.size, f.records, f.crc32) for f in self._feed.catalog.files]
        facts += [data.length, data.sample, data.batch_size, self._feed.plan.task_batches]
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if name in tables:
                contents = tables[name]._contents
                ids = [segment[IDS][:_SAMPLED_ROWS].tobytes() for segment in contents.segments]
                facts += [contents.seed, contents.metadata.clock, ids]
            elif torch.is_tensor(tensor):
                facts.append(checksum(tensor))
        return hashlib.sha256(repr(facts).encode()).hexdigest()


def _model_output(model: Any, batch: Any) -> Mapping[str, Any]:
    """As with `loss=`, a pair is (inputs, targets)."""
    output = model(batch[0] if isinstance(batch, tuple | list) and len(batch) in (1, 2) else batch)
    return output if isinstance(output, Mapping) else {"prediction": output}


def _as_table(columns: object, records: NDArray[np.int64]) -> pa.Table:
    if not isinstance(columns, Mapping) or not all(
        isinstance(n, str) and n != RECORD for n in columns
    ):
        raise ShoalError(
            f"predict_fn must return a dict of columns, by any names but {RECORD!r}, as in "
            "{'score': model(inputs)}."
        )
    arrays = {RECORD: pa.array(records)}
    for name, values in columns.items():
        try:
            arrays[name] = _as_array(values)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise ShoalError(
                f"predict cannot store the column {name!r}: {error}. Have predict_fn give a tensor, an "
                "array or a list, with an entry for each record."
            ) from None
        if len(arrays[name]) != len(records):
            raise ShoalError(
                f"The column {name!r} has {len(arrays[name])} entries for a batch of {len(records)} "
                "records. Have decode and predict_fn keep one for each record."
            )
    return pa.table(arrays)


def _as_array(values: Any) -> pa.Array:
    if torch.is_tensor(values):
        narrow = values.is_floating_point() and values.element_size() < 4
        values = (values.float() if narrow else values).numpy(force=True)
    if not isinstance(values, np.ndarray):
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _like(first: pa.Table, table: pa.Table) -> pa.Table:
    try:
        return table.cast(first.schema)
    except (pa.ArrowException, ValueError) as error:
        raise ShoalError(
            f"A batch's columns differ from the first batch's: {error}. Have predict_fn give the same "
            "names, types and widths each time. For those that vary, give a pyarrow array of one type."
        ) from None


def _tell_launcher() -> None:
    """That the script gets on, though it may never begin a fit."""
    if script := joining.script:
        with suppress(StoreError):
            script.handle.membership.store.write(PREDICTED_KEY, b"1")
