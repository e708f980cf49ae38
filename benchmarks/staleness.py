"""DeepFM's AUC with many async trainers, with and without scale_by_staleness."""

import argparse
import os
import re
import statistics
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import shoal
from benchmarks.quality import deepfm, plain_deepfm, spread
from benchmarks.support.tables import print_table
from tests.support.job import Job
from tests.support.waiting import wait_until


def fit_together(folder, trainers):
    """Or else the first would train much of the job while the others start."""
    fit = shoal.Trainer.fit

    def wait_and_fit(*arguments, **options):
        Path(folder, f"ready.{os.getpid()}").touch()
        wait_until(lambda: len(list(Path(folder).glob("ready.*"))) == trainers, "all trainers")
        return fit(*arguments, **options)

    shoal.Trainer.fit = wait_and_fit


def with_shoal(arguments, trainers):
    """The best AUC, and the staleness of the last seconds."""
    with tempfile.TemporaryDirectory() as folder, closing(Job(folder)) as job:
        job.environment |= {"OMP_NUM_THREADS": 1, "SHOAL_LEASE_TTL": 60}
        job.master(2), job.pserver(), job.pserver()
        command = ["trainer", *job.where(), deepfm.__file__, *arguments]
        for _ in range(trainers):
            job.spawn("trainer", command, fault=partial(fit_together, folder, trainers))
        job.finish()
        found = (
            float(re.search(r"best test AUC ([\d.]+)", job.logs())[1]),
            job.status()["staleness"],
        )
    print(trainers, *arguments[2:], *found, file=sys.stderr)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("criteo", help="the path of 80,000 rows of Criteo's data")
    parser.add_argument("--trainers", type=int, nargs="+", default=[2, 8, 16])
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    runs, rows = [["--data", args.criteo, f"--seed={seed}"] for seed in range(args.seeds)], []
    for trainers in args.trainers:
        for flags in ([], ["--scale-by-staleness"]):
            aucs, staleness = zip(*(with_shoal(run + flags, trainers) for run in runs), strict=True)
            name = " ".join([f"{trainers} trainers", *flags])
            rows.append([name, spread(aucs), f"{statistics.mean(staleness):.1f}"])
    rows.append(["Plain PyTorch", spread([plain_deepfm(run) for run in runs]), "0"])
    print_table([f"{args.seeds} seeds", "Best AUC", "Staleness"], rows)


if __name__ == "__main__":
    main()
