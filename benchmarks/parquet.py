"""Parquet that is read in place: what an epoch fetches from S3, and how well sorted records mix."""

import argparse
import io
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import shoal
from shoal.data import sizes
from shoal.data.plan import Plan
from shoal.proto import job_pb2
from tests.support.job import Job
from tests.support.processes import ROOT
from tests.support.s3 import S3, pointed_at

COLUMNS, CHOSEN, FILE_RECORDS, GROUP_RECORDS = [f"c{n}" for n in range(40)], 10, 800_000, 100_000
USERS, ITEMS, RATINGS, GROUPS = 20_000, 2000, 2_000_000, 64


def train(url, first_step):
    decode = shoal.TableDecoder(COLUMNS[1:CHOSEN], COLUMNS[:1])
    options = {"format_options": {"columns": COLUMNS[:CHOSEN]}, "decode": decode, "shuffle": True}
    model = torch.nn.Linear(CHOSEN - 1, 1)
    trainer = shoal.Trainer(model, torch.optim.SGD(model.parameters()))
    for inputs, targets in trainer.batches(
        shoal.Dataset(url, batch_size=4000, **options), max_epochs=1
    ):
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        trainer.step()
        if not Path(first_step).exists():
            Path(first_step).touch()


def read_from_s3(files):
    values = np.random.default_rng(0).random((len(COLUMNS), FILE_RECORDS), np.float32)
    table, file = pa.table(list(values), COLUMNS), io.BytesIO()
    pq.write_table(table, file, GROUP_RECORDS, use_dictionary=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(S3(Path(folder, "s3")).start()) as s3,
        pointed_at(s3.environment),
        closing(Job(folder, s3=s3)) as job,
    ):
        for number in range(files):
            s3.system.pipe_file(f"jobs/wide/{number}.parquet", file.getvalue())
        job.environment["PYTHONPATH"], first, start = ROOT, Path(folder, "first"), time.time()
        run = job.run("--trainers=2", script=[__file__, "train", "s3://jobs/wide", first])
        if run.wait(3600):
            sys.exit(run.output)
        fetched = sum(size for path, size in s3.sent if path.startswith("/jobs/wide/"))
        print(
            f"{files * file.tell() / 1e9:.1f} GB: the first step after "
            f"{first.stat().st_mtime - start:.1f} s, and the end after {time.time() - start:.0f} s. "
            f"It fetched {fetched / (files * FILE_RECORDS * CHOSEN * 4):.2f} times the chosen columns, "
            f"and its folder has {s3.system.du(str(job.dir)) / 1e6:.2f} MB."
        )


def ratings():
    """Made up, of rank 8 with biases and noise. The training set is sorted by user."""
    random = torch.Generator().manual_seed(0)
    tastes, traits = (torch.randn(count, 9, generator=random) / 2 for count in (USERS, ITEMS))
    users, items = (torch.randint(n, (RATINGS + 10**5,), generator=random) for n in (USERS, ITEMS))
    users[:RATINGS] = users[:RATINGS].sort().values
    return (
        users,
        items,
        rate(tastes[users], traits[items]) + torch.randn(len(users), generator=random) / 2,
    )


def rate(tastes, traits):
    return (tastes[:, 1:] * traits[:, 1:]).sum(1) + tastes[:, 0] + traits[:, 0]


def held_out_error(data, groups, seed):
    """Of torch itself, on the batches that one trainer would get."""
    spec = job_pb2.Spec(data=job_pb2.Data(batch_size=2048, shuffle=True), seed=seed)
    with patch.object(sizes, "TASK_BYTES", 16 << 20):  # or all would fit, and get a full shuffle
        plan = Plan(spec, sizes.make_plan(spec, [job_pb2.DataFile(records=RATINGS)], groups))
    torch.manual_seed(seed)
    tables = [(torch.randn(count, 9) / 10).requires_grad_() for count in (USERS, ITEMS)]
    optimizer = torch.optim.Adagrad(tables, 0.1)

    def error(records):
        users, items, stars = (column[records] for column in data)
        return (rate(tables[0][users], tables[1][items]) - stars).square().mean()

    for epoch, task in np.ndindex(12, plan.tasks):
        for batch in torch.from_numpy(plan.task_records(epoch, task)).split(plan.batch_size):
            optimizer.zero_grad()
            error(batch).backward()
            optimizer.step()
    return error(slice(RATINGS, None)).sqrt().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=40, help="of 128 MB each")
    read_from_s3(parser.parse_args().files)
    data, groups = ratings(), sizes.Groups([RATINGS // GROUPS] * GROUPS, 24 * RATINGS)
    full, grouped = (
        statistics.mean(held_out_error(data, each, seed) for seed in range(3))
        for each in (None, groups)
    )
    print(f"Held-out RMSE: {grouped:.4f} by row groups, and {full:.4f} with a full shuffle.")


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["train"] else main()
