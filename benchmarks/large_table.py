"""Memory and time with a large table: it is filled and trained on 2 shards, and resumed on 3.

Steps are timed when the table is full, on ids drawn evenly from all of it, which caches like least.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

import shoal
from benchmarks import workloads as w
from benchmarks.support.usage import peak_bytes
from tests.support.job import Job
from tests.support.processes import ROOT

FILL, TIMED = 250_000, 500  # rows in a step that fills, and steps of each run that are timed
ROW_BYTES = 8 + 2 * 4 * w.DIM  # the id, the weights and Adagrad's sum
CHECKED = torch.arange(1000) * 997


def train(rows, run, report):
    """As the job's one trainer."""
    torch.manual_seed(0)
    table, head = shoal.Embedding(w.DIM), w.dense_part("sparse")
    optimizers = [torch.optim.Adagrad(table.parameters()), torch.optim.Adam(head.parameters())]
    trainer = shoal.Trainer(torch.nn.Sequential(table, head), optimizers)
    fills, times, found = rows // FILL, [], {}
    last = fills + TIMED * run
    for _ in trainer.batches(DataLoader(range(10**6), None), max_steps=last):
        if (step := trainer.global_step) < fills:
            table(torch.arange(FILL) + step * FILL).sum().backward()
        else:
            if not times:
                found |= {"first": time.time(), "before": table(CHECKED).sum().item()}
            ids = torch.randint(rows, (w.BATCH["sparse"], w.FIELDS))
            w.LOSS["sparse"](trainer.model(ids), (ids[:, 0] % 2).float()).backward()
            times.append(time.perf_counter())
        trainer.step()
        if step == last - 1:
            found |= {"last": time.time(), "after": table(CHECKED).sum().item()}
    found["step"] = statistics.median(after - before for before, after in pairwise(times))
    Path(report).write_text(json.dumps(found | {"trainer": peak_bytes("self")}))


def run_job(job, rows, run, pservers):
    report, start, peaks = job.folder / "report.json", time.time(), {}
    script = [__file__, "train", rows, run, report]
    process = job.run(
        f"--pservers={pservers}", "--checkpoint-interval=1e6", "--keep-checkpoints=1", script=script
    )
    while process.running:
        for child in job.descendants():
            try:
                peaks[child.cmdline()[-1], child.pid] = peak_bytes(child.pid)
            except (IndexError, OSError, psutil.Error):  # it has just ended
                continue
        time.sleep(0.5)
    if process.wait():
        sys.exit(process.output)
    found = json.loads(report.read_text())
    shards, master = (
        [n for (role, _), n in peaks.items() if role == r] for r in ("pserver", "master")
    )
    sizes = json.loads(job.command("status", "--json").output)["tables"]
    assert sum(size["rows"] for size in sizes) == rows
    print(
        f"{rows:,} rows on {pservers} shards: a step takes {1000 * found['step']:.1f} ms. Peaks: the "
        f"shards {sum(shards) / 1e6:,.0f} MB, {sum(shards) / (rows * ROW_BYTES):.2f} times their rows; "
        f"the trainer {found['trainer'] / 1e6:,.0f} MB; the master {max(master) / 1e6:,.0f} MB. "
        f"{found['first'] - start:.0f} s until the table was full, and "
        f"{time.time() - found['last']:.0f} s from the last step to the exit.",
        flush=True,
    )
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=50, help="millions; it needs 400 MB of disk each"
    )
    rows, steps = parser.parse_args().rows * 10**6, []
    for size in (rows // 10 // FILL * FILL, rows):
        with tempfile.TemporaryDirectory() as folder, closing(Job(folder)) as job:
            job.environment |= {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1}
            first = run_job(job, size, 1, pservers=2)
            steps.append(first["step"])
            if size == rows:
                assert run_job(job, size, 2, pservers=3)["before"] == first["after"]
    print(f"A step takes {steps[1] / steps[0]:.2f} times as long with ten times the rows.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    else:
        main()
