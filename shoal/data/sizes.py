"""Chooses the sizes of a new job's tasks and runs. They depend on the data, never on the cluster."""

from collections.abc import Sequence

from shoal.data.formats.registry import DATA_LOADER
from shoal.data.plan import ceil_div
from shoal.errors import ShoalError
from shoal.proto import job_pb2

# Enough tasks that trainers finish an async epoch together, each small enough to hold in memory.
_TASKS = 32
_MOST_TASK_RECORDS = 1 << 14
_MOST_TASK_BATCHES = 512
# Up to twice this many records get a full shuffle. Beyond it runs grow, to keep reads long.
_RUNS = 1 << 16
_MOST_RUN_RECORDS = 64


class NoRecordsError(ShoalError):
    pass


def make_plan(spec: job_pb2.Spec, files: Sequence[job_pb2.DataFile]) -> job_pb2.Plan:
    data = spec.data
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
    batches = ceil_div(records, data.batch_size)
    wanted = ceil_div(batches, spec.batches_per_step or _TASKS)
    most = min(_MOST_TASK_BATCHES, max(1, _MOST_TASK_RECORDS // data.batch_size))
    most = _MOST_TASK_RECORDS if spec.record_epochs else most
    run = 1 if loader else min(_MOST_RUN_RECORDS, max(1, records // _RUNS))
    return job_pb2.Plan(records=records, task_batches=min(wanted, most), run_records=run)


def _describe_empty(files: Sequence[job_pb2.DataFile]) -> str:
    others = f"and the {len(files) - 1} other files are" if len(files) > 1 else "is"
    return f"{files[0].path!r} {others} empty or blank"
