"""Parquet that is read where it lies."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.data import sizes, storage
from shoal.data.catalog import Catalog
from shoal.data.dataset import describe
from shoal.data.index import index_files
from shoal.data.plan import Plan
from shoal.data.reader import Reader
from shoal.proto import job_pb2
from shoal.trainer.run import joining
from tests.support.small import adding, total


def write(path="t.parquet", records=6400, group=100):
    noise = np.random.default_rng(0).random((2, records))
    columns = {"n": range(records), "used": noise[0], "unused": noise[1]}
    pq.write_table(pa.table(columns | {"list": [[n] for n in range(records)]}), path, group)
    return path


def opened(files, in_place=True, **options):
    options["in_place"] = in_place
    dataset = shoal.Dataset(files, batch_size=10, shuffle=True, format_options=options)
    catalog = Catalog(index_files(spec := job_pb2.Spec(data=describe(dataset)), Path()))
    reader = Reader(spec.data, catalog, Path())
    return Plan(spec, sizes.make_plan(spec, catalog.files, reader.groups)), reader


def read(reader, numbers):
    return reader.read(np.array(numbers)).pick(range(len(numbers)))


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=9).filter(sum),
    *(st.integers(1, 5), st.integers(0, 3), st.integers(1, 6), st.booleans()),
)
def test_an_epoch_has_each_record_once_and_few_tasks_share_a_group(
    groups, batch_size, width, task_batches, drop_last
):
    data = job_pb2.Data(batch_size=batch_size, shuffle=True, drop_last=drop_last)
    cuts = job_pb2.Plan(records=sum(groups), task_batches=task_batches, groups=groups)
    plan = Plan(job_pb2.Spec(data=data, batches_per_step=width), cuts)
    tasks = [plan.task_records(1, task).tolist() for task in range(plan.tasks)]
    seen = [record for task in tasks for record in task]
    assert len(seen) == len(set(seen) & set(range(sum(groups)))) == plan.epoch_records
    assert [-(-len(task) // batch_size) for task in tasks] == list(
        map(plan.size, range(plan.tasks))
    )
    touched = sum(len(set(np.searchsorted(np.cumsum(groups), task, "right"))) for task in tasks)
    assert touched < len(groups) + max(1, len(tasks))


def test_only_the_chosen_columns_are_read_once_and_nothing_is_copied(monkeypatch):
    monkeypatch.setattr(sizes, "TASK_BYTES", 1 << 16)
    path, asked, read_ranges = write(), [], storage.read_ranges
    plan, reader = opened(path, columns=["list", "n"])
    monkeypatch.setattr(storage, "read_ranges", lambda p, r: asked.extend(r) or read_ranges(p, r))
    tasks = [plan.task_records(0, task).tolist() for task in range(plan.tasks)]
    for task in tasks:
        assert read(reader, task).to_pydict() == {"list": [[n] for n in task], "n": task}
    assert len(tasks) == 8 and len({n // 100 for n in tasks[0][:40]}) == 8
    footer = Path(path).stat().st_size - 8
    chunks = [span for span in asked if span[1] < footer]
    assert len(chunks) == len(set(chunks)) == 2 * 64 and not list(Path("index").glob("*.copy"))


def test_a_dataset_that_fits_in_memory_has_the_batches_of_its_copy():
    (ours, reader), (theirs, copy) = opened(write()), opened("t.parquet", in_place=False)
    assert (records := ours.task_records(2, 3).tolist()) == theirs.task_records(2, 3).tolist()
    assert read(reader, records) == read(copy, records)


def test_too_few_row_groups_to_mix_are_warned_of(monkeypatch, caplog):
    monkeypatch.setattr(sizes, "TASK_BYTES", 1 << 16)
    opened(write(group=1600))
    assert "mixes only 3 of the dataset's 4 row groups" in caplog.text


def test_a_file_that_is_changed_or_cut_is_named():
    pq.write_table(pa.table({"n": [1, 2, 3]}), "t.parquet", compression=None)
    _, reader = opened("t.parquet")
    os.utime("t.parquet", (1, 1))
    assert opened("t.parquet")[1].headers[0].crc32 == reader.headers[0].crc32
    pq.write_table(pa.table({"n": [3, 2, 1]}), "t.parquet", compression=None)  # the same footer
    with pytest.raises(shoal.ShoalError, match=r"t\.parquet' changed during the job"):
        read(reader, [1])
    Path("t.parquet").write_bytes(Path("t.parquet").read_bytes()[:-9])
    with pytest.raises(shoal.ShoalError, match="is cut, corrupt or no Parquet file, in its footer"):
        opened("t.parquet")


@pytest.mark.parametrize("in_place", [False, True])
def test_folders_give_the_columns_that_pyarrow_gives_but_only_when_asked(in_place):
    columns = {"day": ["2026-12-01", "a/b c", None], "hour": [7, -1, 7], "code": ["1", "x", "2"]}
    pq.write_to_dataset(pa.table(columns | {"n": [0, 1, 2]}), "t", partition_cols=list(columns))
    theirs = pyarrow.dataset.dataset("t", partitioning="hive").to_table().sort_by("n")

    def ours(**options):
        return pa.table(read(opened("t", in_place, **options)[1], [0, 1, 2])).sort_by("n")

    assert ours(partitioning="hive") == theirs
    assert ours(columns=["hour", "n"]) == theirs.select(["hour", "n"])
    assert ours() == theirs.select(["n"])


@pytest.mark.usefixtures("forked_roles")
def test_a_job_that_began_with_a_copy_goes_on_with_one(monkeypatch):
    def fit(folder, epochs, **options):
        joining._fits_by_folder.clear()
        data = shoal.Dataset(path, batch_size=8, decode=lambda batch: sum(batch["n"].to_pylist()))
        trainer = adding(dir=folder, step_fn=lambda model, batch: -model[0] * batch)
        trainer.fit(data, max_epochs=epochs, **options)
        return total(trainer), bool(list(Path(folder).glob("index/*.copy")))

    path = write(records=20)
    assert fit("old", 1) == (190, True)
    path = f"local://{Path(path).absolute()}"  # to Shoal, as remote as any URL
    assert fit("old", 2) == (380, True) and fit("new", 2) == (380, False)
    assert fit("resumed", 3, ckpt_path="old") == (570, True)
