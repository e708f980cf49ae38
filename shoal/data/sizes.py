"""Chooses the sizes of a new job's tasks and runs. They depend on the data, never on the cluster."""

from collections.abc import Sequence
from typing import NamedTuple

from shoal.data.formats.registry import DATA_LOADER
from shoal.data.plan import ceil_div
from shoal.errors import ShoalError
from shoal.process.logs import log
from shoal.proto import job_pb2

# Enough tasks that trainers finish an async epoch together, each small enough to hold in memory.
_TASKS = 32
_MOST_TASK_RECORDS = 1 << 14
_MOST_TASK_BATCHES = 512
# Up to twice this many records get a full shuffle. Beyond it runs grow, to keep reads long.
_RUNS = 1 << 16
_MOST_RUN_RECORDS = 64
# A task of row groups reads those at its two ends in part, so it has several.
TASK_BYTES, _BYTES_A_RECORD = 256 << 20, 32
_LEAST_GROUPS, _MIXING_GROUPS = 3, 8


class Groups(NamedTuple):
    """The row groups of a dataset that is read in place."""

    records: list[int]
    bytes: int  # of all, in memory

    def fitting(self) -> int:
        """How many fit in a task's memory."""
        size = self.bytes + _BYTES_A_RECORD * sum(self.records)
        return TASK_BYTES * len(self.records) // max(1, size)


class NoRecordsError(ShoalError):
    pass


def make_plan(
    spec: job_pb2.Spec, files: Sequence[job_pb2.DataFile], groups: Groups | None = None
) -> job_pb2.Plan:
    data = spec.data
    if data.watched:  # it only stands in until the first segment brings its own
        return job_pb2.Plan(records=1, task_batches=1, run_records=1)
    loader = data.format == DATA_LOADER
    records = data.length if loader else sum(file.records for file in files)
    if not records:
        where = "The DataLoader's dataset is empty" if loader else _describe_empty(files)
        raise NoRecordsError(
            f"The dataset has no records. {where}. Check that it is the right one."
        )
    if data.drop_last and records < data.batch_size:
        raise NoRecordsError(
            f"The dataset has {records} records, so batch_size={data.batch_size} with "
            "drop_last=True leaves none. Lower batch_size, or set drop_last=False."
        )
    batch_size = data.batch_size * max(1, spec.local_steps)
    batches = ceil_div(records, batch_size)
    # Without a shuffle, the tasks of a sync step take turns with each group anyway.
    if (
        groups
        and groups.fitting() < len(groups.records)
        and (data.shuffle or spec.batches_per_step < 2)
    ):
        return _plan_of_groups(spec, groups, batches)
    wanted = ceil_div(batches, spec.batches_per_step or _TASKS)
    most = min(_MOST_TASK_BATCHES, max(1, _MOST_TASK_RECORDS // batch_size))
    most = _MOST_TASK_RECORDS if spec.record_epochs else most
    run = 1 if loader else min(_MOST_RUN_RECORDS, max(1, records // _RUNS))
    return job_pb2.Plan(records=records, task_batches=min(wanted, most), run_records=run)


def _plan_of_groups(spec: job_pb2.Spec, groups: Groups, batches: int) -> job_pb2.Plan:
    count, width = len(groups.records), max(1, spec.batches_per_step)
    wanted = max(_MIXING_GROUPS, count // _TASKS)
    each = max(_LEAST_GROUPS, min(wanted, groups.fitting() // width))
    if spec.data.shuffle and (mixed := min(count, each * width)) < _MIXING_GROUPS:
        log.warning(
            "the shuffle mixes only %d of the dataset's %d row groups at a time; if their records "
            "are sorted, write smaller row groups, or pass format_options={'in_place': False}",
            *(mixed, count),
        )
    task_batches = min(ceil_div(batches * each, count), ceil_div(batches, width))
    return job_pb2.Plan(
        records=sum(groups.records), task_batches=task_batches, groups=groups.records
    )


def _describe_empty(files: Sequence[job_pb2.DataFile]) -> str:
    others = f"and the {len(files) - 1} other files are" if len(files) > 1 else "is"
    return f"{files[0].path!r} {others} empty or blank"
